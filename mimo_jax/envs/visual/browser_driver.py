"""Takes a screenshot of one page in Chromium. It runs inside the sandbox, on the standard library alone.

It reads job.json, and serves the page from the folder `site`. It prints "ready" before Chromium loads the
page, so that any later failure is the page's fault, and then prints its result as a line of JSON.
It speaks the Chrome DevTools Protocol over a pipe.
"""

import base64
import fcntl
import itertools
import json
import mimetypes
import os
import select
import shutil
import time
import urllib.parse
from pathlib import Path
from typing import Any

_ORIGIN = "http://page.localhost/"  # Never looked up: every request is answered from here.
_FLAGS = """--headless --remote-debugging-pipe --user-data-dir=profile --no-first-run --disable-gpu
    --disable-quic --disable-background-networking --disable-component-update --disable-sync
    --disable-extensions --disable-crash-reporter --block-new-web-contents --no-proxy-server --mute-audio
    --hide-scrollbars --force-color-profile=srgb --disable-lcd-text --disable-partial-raster
    --no-startup-window --disable-default-apps --disable-component-extensions-with-background-pages"""
# The browser's own interface is made of pages too, which would take a third of the time.
_UNUSED = "InitialWebUI,PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIReloadButton"
# A page that is not live runs no script and shows no picture, so it cannot just embed the target.
_STILL = "default-src 'none'; style-src 'self' 'unsafe-inline'; sandbox allow-same-origin"
_LIVE = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
_SETTLE_SECONDS = 0.3  # For scripts to finish what they begin on loading.
_SCROLL_SECONDS = 0.1
_HEIGHT = "document.documentElement?.scrollHeight ?? 0"
_MAX_ERRORS = 10


class Page:
    def __init__(self, program: str, job: dict[str, Any]) -> None:
        self.job, self.numbers, self.buffer = job, itertools.count(1), b""
        self.errors: list[str] = []
        self.replies: dict[int, dict[str, Any]] = {}
        self.session: dict[str, str] = {}
        self.loaded = False
        (commands, self.to_browser), (self.from_browser, replies) = os.pipe(), os.pipe()
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for end in (commands, replies)]
        actions = [(os.POSIX_SPAWN_DUP2, old, new) for old, new in zip([2, *ends], (1, 3, 4), strict=True)]
        flags = [*_FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
        features = f"{_UNUSED},SpareRendererForSitePerProcess,OptimizationHints,MediaRouter"
        flags.append(f"--disable-features={features}")
        if _is_confined():
            flags.append("--no-sandbox")
        os.posix_spawn(program, [program, *flags], os.environ, file_actions=actions)
        for end in (commands, replies, *ends):
            os.close(end)

    def open(self) -> None:
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Fetch", "Inspector"):
            self.call(f"{domain}.enable")
        size = {side: self.job[side] for side in ("width", "height")}
        self.call("Emulation.setDeviceMetricsOverride", **size, deviceScaleFactor=1, mobile=False)
        self.call("Page.captureScreenshot")  # Starts the compositor before the page's time limit does.

    def look(self) -> dict[str, Any]:
        self.loaded = False
        frame = self.call("Page.navigate", url=_ORIGIN + urllib.parse.quote(self.job["entry"]))["frameId"]
        while not self.loaded:
            self.receive()
        self.wait(_SETTLE_SECONDS if self.job["live"] else 0)
        # The page's scripts cannot reach into this world, to change what its functions return.
        world = self.call("Page.createIsolatedWorld", frameId=frame)["executionContextId"]

        def evaluate(expression: str) -> Any:
            reply = self.call("Runtime.evaluate", expression=expression, contextId=world, returnByValue=True)
            if "exceptionDetails" in reply:
                raise RuntimeError("it cannot be measured")
            return reply["result"].get("value")

        if tallest := self.job["tallest"]:
            for top in range(0, tallest, self.job["height"] // 2):  # Parts may appear only once in view.
                if top >= evaluate(_HEIGHT):
                    break
                evaluate(f"scrollTo({{top: {top}, behavior: 'instant'}})")
                self.wait(_SCROLL_SECONDS)
            evaluate("scrollTo({top: 0, behavior: 'instant'})")
            self.wait(_SCROLL_SECONDS)
        self.call("Emulation.setScriptExecutionDisabled", value=True)
        evaluate(f"{Path('measure.js').read_text()}\nstopAnimations()")
        if tallest:
            height = min(max(evaluate(_HEIGHT), self.job["height"]), tallest)
            clip = {"x": 0, "y": 0, "width": self.job["width"], "height": height, "scale": 1}
            picture = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"]
            return {"picture": picture, "errors": self.errors}
        seen: dict[str, Any] = {"picture": self.call("Page.captureScreenshot")["data"]}
        if self.job["live"]:
            seen |= evaluate("measure()")
            evaluate("hideText()")
            seen["without_text"] = self.call("Page.captureScreenshot")["data"]
        return seen | {"errors": self.errors}

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.receive(left)

    def send(self, method: str, **parameters: Any) -> int:
        message = {"id": next(self.numbers), "method": method, "params": parameters, **self.session}
        data = json.dumps(message).encode() + b"\0"
        while data:
            data = data[os.write(self.to_browser, data) :]
        return message["id"]  # type: ignore[return-value]

    def call(self, method: str, **parameters: Any) -> dict[str, Any]:
        number = self.send(method, **parameters)
        while number not in self.replies:
            self.receive()
        if "error" in (reply := self.replies.pop(number)):
            raise RuntimeError(f"{method}: {reply['error']['message']}")
        return reply["result"]

    def receive(self, seconds: float | None = None) -> None:
        if not select.select([self.from_browser], [], [], seconds)[0]:
            return
        if not (piece := os.read(self.from_browser, 1 << 20)):
            raise RuntimeError("the browser ended")
        *whole, self.buffer = (self.buffer + piece).split(b"\0")
        for message in map(json.loads, whole):
            if "id" in message:
                self.replies[message["id"]] = message
            else:
                self.notice(message["method"], message.get("params", {}))

    def notice(self, event: str, facts: dict[str, Any]) -> None:
        if event == "Fetch.requestPaused":
            self.serve(facts["requestId"], facts["request"]["url"])
        elif event == "Page.loadEventFired":
            self.loaded = True
        elif event == "Page.javascriptDialogOpening":
            self.send("Page.handleJavaScriptDialog", accept=True)
        elif event == "Inspector.targetCrashed":
            raise RuntimeError("it crashed the browser's tab")
        elif event == "Runtime.exceptionThrown":
            details = facts["exceptionDetails"]
            self.note(details.get("exception", {}).get("description") or details["text"])
        elif event == "Log.entryAdded" and facts["entry"]["level"] == "error":
            self.note(f"{facts['entry']['text']} {facts['entry'].get('url', '')}")

    def note(self, error: str) -> None:
        if len(self.errors) < _MAX_ERRORS:
            self.errors.append(" ".join(error[:200].encode(errors="replace").decode().split()))

    def serve(self, request: str, url: str) -> None:
        name = urllib.parse.unquote(urllib.parse.urlsplit(url).path)[1:] if url.startswith(_ORIGIN) else ""
        kind = mimetypes.guess_type(f"/{name}")[0] or "text/plain"
        found = name in self.job["files"] and (self.job["live"] or kind in ("text/html", "text/css"))
        headers = {"Content-Type": f"{kind}; charset=utf-8", "X-Content-Type-Options": "nosniff"}
        headers["Content-Security-Policy"] = _LIVE if self.job["live"] else _STILL
        body = Path("site", self.job["files"][name]).read_bytes() if found else b""
        self.send(
            "Fetch.fulfillRequest",
            requestId=request,
            responseCode=200 if found or name == "favicon.ico" else 404,  # The browser asks for it unbidden.
            responseHeaders=[{"name": key, "value": value} for key, value in headers.items()],
            body=base64.b64encode(body).decode(),
        )


def _is_confined() -> bool:
    """Chromium's own sandbox starts neither as root nor under a filter that forbids new namespaces."""
    status = Path("/proc/self/status")
    return os.geteuid() == 0 or (status.exists() and "Seccomp:\t2" in status.read_text())


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    if not (program := next(filter(None, map(shutil.which, job["programs"])), None)):
        print("missing", flush=True)
        return
    page = Page(program, job)
    page.open()
    print("ready", flush=True)
    try:
        seen = page.look()
    except (RuntimeError, BrokenPipeError) as error:
        seen = {"failure": str(error)}
    print(json.dumps(seen), flush=True)


if __name__ == "__main__":
    main()
