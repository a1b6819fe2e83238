"""Starts a task's MCP servers, and passes calls on to them. It runs in the sidecar, on the standard library.

Each line that it reads is JSON, and so is the line that answers it. The first is the job, and is answered
by each server's tools. Every later one is a call. An answer has either `result` or `error`, and is
`broken` if the server could not be reached or gave no response in time.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
from typing import Any

_MOST_BYTES = 4 << 20  # Of one response.
_GREETING = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "mimo-jax", "version": "1"},
}


class Session:
    """A session of MCP's streamable HTTP. Each call gets a new one, since a server may have restarted."""

    def __init__(self, server: dict[str, Any], seconds: float) -> None:
        self.url, self.seconds = server["url"], seconds
        self.headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        self.headers.update(server["headers"])
        self.headers["MCP-Protocol-Version"] = self.ask("initialize", _GREETING)["protocolVersion"]
        self.send("POST", {"jsonrpc": "2.0", "method": "notifications/initialized"})

    def ask(self, method: str, params: dict[str, Any]) -> Any:
        response, body = self.send("POST", {"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        texts = [body]
        if "text/event-stream" in response.getheader("Content-Type", ""):
            events = (event.split(b"\n") for event in body.replace(b"\r\n", b"\n").split(b"\n\n"))
            texts = [b"\n".join(x[5:] for x in lines if x.startswith(b"data:")) for lines in events]
        elif response.status != 200:
            raise ValueError(f"status {response.status}: {body[:300].decode(errors='replace')}")
        for message in (json.loads(text) for text in texts if text.strip()):
            if "result" in message:
                return message["result"]
            if "error" in message:
                raise ValueError(message["error"]["message"])
        raise ConnectionError("the server gave no response")

    def send(self, verb: str, message: object = None) -> tuple[http.client.HTTPResponse, bytes]:
        for _ in range(2):  # Some servers redirect /mcp to /mcp/.
            url = urllib.parse.urlsplit(self.url)
            connection = http.client.HTTPConnection(url.netloc, timeout=self.seconds)
            try:
                connection.request(verb, url.path, json.dumps(message) if message else None, self.headers)
                response = connection.getresponse()
                body = response.read(_MOST_BYTES + 1)
            finally:
                connection.close()
            if response.status not in (307, 308):
                break
            self.url = urllib.parse.urljoin(self.url, response.getheader("Location"))
        if len(body) > _MOST_BYTES:
            raise ValueError(f"the result is over {_MOST_BYTES >> 20} MiB")
        if session := response.getheader("Mcp-Session-Id"):
            self.headers["Mcp-Session-Id"] = session
        return response, body

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        if "Mcp-Session-Id" in self.headers:
            with contextlib.suppress(OSError):  # The call has been made, whatever becomes of the session.
                self.send("DELETE")


def set_up(job: dict[str, Any]) -> None:
    if not os.path.exists(python := job["python"]):  # Xiaomi's scripts name their image's interpreter.
        with open(python, "w") as file:
            file.write('#!/bin/sh\nexec python3 "$@"\n')
        os.chmod(python, 0o755)
    os.chdir(job["folder"])
    deadline = time.monotonic() + job["setup_seconds"]
    with tempfile.TemporaryFile("a+b") as log:
        try:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            limit, variables = job["setup_seconds"], {**os.environ, **job["variables"]}
            if status := subprocess.call(job["setup"], shell=True, timeout=limit, env=variables, **streams):
                raise ValueError(f"it ended with status {status}")
            for port in job["ports"]:
                while not is_open(port):
                    if time.monotonic() > deadline:
                        raise ValueError(f"nothing listens on port {port}")
                    time.sleep(0.02)
        except (ValueError, subprocess.TimeoutExpired) as error:
            log.seek(max(log.seek(0, os.SEEK_END) - 600, 0))
            raise ValueError(f"{error}: {' '.join(log.read().decode(errors='replace').split())}") from None


def is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def tools_of(server: dict[str, Any], seconds: float) -> list[Any]:
    with Session(server, seconds) as session:
        page = session.ask("tools/list", {})
        tools = page["tools"]
        while page.get("nextCursor"):
            page = session.ask("tools/list", {"cursor": page["nextCursor"]})
            tools += page["tools"]
        return tools


def main() -> None:
    job: dict[str, Any] = {}
    for line in sys.stdin:
        request, reply = json.loads(line), dict[str, Any]()
        try:
            if not job:
                set_up(job := request)
                servers = job["servers"].items()
                reply["result"] = {name: tools_of(server, job["seconds"]) for name, server in servers}
            else:
                with Session(job["servers"][request.pop("server")], job["seconds"]) as session:
                    reply["result"] = session.ask("tools/call", request)
        except Exception as error:
            reply["error"] = str(error) or type(error).__name__
            reply["broken"] = isinstance(error, (OSError, http.client.HTTPException))
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
