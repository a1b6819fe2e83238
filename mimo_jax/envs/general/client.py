#!/usr/bin/env python3
"""Passes a command to the task's software, and prints its reply.

Every command in a workspace's bin/ is a copy of this file, so it may import only the standard library.
"""

import http.client
import json
import os
import sys

PORT = 7117  # On the sandbox's own loopback.
_MCP_USAGE = """usage: mcp list                  shows the tools
       mcp call TOOL ['{JSON}']  calls one with these arguments
       mcp stdio                 serves an MCP client on standard input and output"""


def _post(route: str, body: bytes) -> bytes:
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request("POST", route, body, {"Content-Type": "application/json"})
    return connection.getresponse().read()


def _ask(route: str, request: object) -> dict:
    reply = json.loads(_post(route, json.dumps(request).encode()))
    if "error" in reply:
        sys.exit(f"Error: {reply['error']['message']}")
    return reply


def _mcp(words: list[str]) -> tuple[int, str]:
    envelope = {"jsonrpc": "2.0", "id": 1}
    if words == ["list"]:
        tools = _ask("/mcp", {**envelope, "method": "tools/list"})["result"]["tools"]
        return 0, "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    if words[:1] == ["call"] and len(words) in (2, 3):
        try:
            call = {"name": words[1], "arguments": json.loads(words[2]) if words[2:] else {}}
        except ValueError as error:
            return 2, f"Error: the arguments are not JSON ({error})"
        result = _ask("/mcp", {**envelope, "method": "tools/call", "params": call})["result"]
        return int(result["isError"]), result["content"][0]["text"]
    if words == ["stdio"]:
        for line in sys.stdin.buffer:
            if line.strip() and (reply := _post("/mcp", line)):
                print(reply.decode(), flush=True)
        sys.exit()
    return (0 if words in (["--help"], ["-h"]) else 2), _MCP_USAGE


def main() -> None:
    program, words = os.path.basename(sys.argv[0]), sys.argv[1:]
    status, text = _mcp(words) if program == "mcp" else _ask("/cli", [program, *words]).values()
    print(text, file=sys.stderr if status else sys.stdout)
    sys.exit(status)


if __name__ == "__main__":
    main()
