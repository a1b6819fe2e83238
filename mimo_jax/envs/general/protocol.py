"""Offers the mock software over the Model Context Protocol: JSON-RPC, with tools and no session."""

import json
import shlex
from typing import Any

from mimo_jax.agents.tools import ToolError
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.general.software import Toolbox

# The versions that begin with `initialize`. Later clients fall back to it if `server/discover` fails.
_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
PARSE_ERROR, INVALID_REQUEST, _UNKNOWN_METHOD, _INVALID_PARAMS = -32700, -32600, -32601, -32602


def failure(code: int, message: str, request_id: Any = None) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def respond(software: Toolbox, message: Any) -> dict[str, Any] | None:
    """Returns the response to one JSON-RPC message, or None for a notification."""
    if not (isinstance(message, dict) and isinstance(message.get("method"), str)):
        return failure(INVALID_REQUEST, "send one JSON-RPC request, as an object with a method")
    if "id" not in message:
        return None
    method, request_id, params = message["method"], message["id"], message.get("params") or {}
    if type(request_id) not in (str, int):
        return failure(INVALID_REQUEST, "an id must be text or a whole number")
    if not isinstance(params, dict):
        return failure(_INVALID_PARAMS, "params must be an object", request_id)
    result: dict[str, Any] = {}
    if method == "initialize":
        asked = params.get("protocolVersion")
        result["protocolVersion"] = asked if asked in _VERSIONS else _VERSIONS[-1]
        result |= {"capabilities": {"tools": {}}, "serverInfo": {"name": "workspace", "version": "1"}}
    elif method == "tools/list":
        result["tools"] = [
            {"name": tool.name, "description": tool.description, "inputSchema": tool.parameters}
            for tool in software.tools
        ]
    elif method == "tools/call":
        name, arguments = params.get("name"), params.get("arguments") or {}
        if name not in [tool.name for tool in software.tools]:
            return failure(_INVALID_PARAMS, f"there is no tool {name!s:.60}", request_id)
        if not isinstance(arguments, dict):
            return failure(_INVALID_PARAMS, "the arguments must be an object", request_id)
        result = _called(software, str(name), arguments)
    elif method != "ping":
        return failure(_UNKNOWN_METHOD, f"there is no method {method:.60}", request_id)
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def _called(software: Toolbox, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        text, failed = software.call(name, arguments), False
    except ToolError as error:
        text, failed = f"Error: {error}", True
    return {"content": [{"type": "text", "text": text}], "isError": failed}


def mcp_command_of(call: ToolCall) -> str:
    return shlex.join(["bin/mcp", "call", call.name, json.dumps(call.arguments, ensure_ascii=False)])
