"""What a request may name, on files and loopback servers of the test's own."""

import contextlib
import http.server
import itertools
import os
import random
import threading
import time

import pytest

from mimo_jax.errors import UserError
from mimo_jax.serving.access import Access, Allowance


@pytest.fixture
def tree(tmp_path):
    for name in ("open/a b", "open/sub/b", "open2/secret", "secret"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    links = {
        "open/in": "sub/b",
        "open/out": "../secret",
        "open/up": "..",
        "open/loop": "loop",
        "alias": "open",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "open/pipe")
    return tmp_path


def outcome(access, name, **left):
    try:
        return access.read(str(name), Allowance(**left))
    except UserError as error:
        return str(error)


def test_a_folder_gives_its_own_files_and_one_answer_for_all_else(tree):
    access = Access.of(tree / "alias", ())
    for name in ("a b", "sub/../a b", tree / "open/a b", tree / "alias/a b", (tree / "open/a b").as_uri()):
        assert outcome(access, name) == b"open/a b"
    assert outcome(access, "in") == b"open/sub/b"
    others = ["out", "up/secret", "../secret", "../open2/secret", tree / "secret", (tree / "secret").as_uri()]
    others += [
        f"file://{tree}/open/%2e%2e/secret",
        f"file://other{tree}/open/in",
        "../absent",
        "sub",
        "",
        "pipe",
    ]
    others += ["loop", "a\0", "x" * 5000]
    assert {outcome(access, name) for name in others} == {outcome(access, "absent")}
    assert "bytes in all" in outcome(access, "a b", bytes=7)
    assert outcome(Access(), tree / "secret") == outcome(Access(), tree / "absent")
    assert "reads no files" in outcome(Access(), tree / "secret")


def test_no_path_leads_out_of_the_folder(tree):
    rng, access = random.Random(0), Access.of(tree / "open", ())
    steps = ["..", ".", "", "up", "out", "in", "sub", "b", "secret", "open", "open2", "alias"]
    found = {outcome(access, "./" + "/".join(rng.choices(steps, k=rng.randint(1, 4)))) for _ in range(3000)}
    assert found == {b"open/sub/b", outcome(access, "absent")}


@contextlib.contextmanager
def host():
    """Yields its HOST:PORT, and the paths that it has been asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            route, _, rest = self.path[1:].partition("?")
            ok = "HTTP/1.0 200 OK\r\n"
            pieces = {
                "file": [f"{ok}Content-Length: 4\r\n\r\nfile"],
                "cut": [f"{ok}Content-Length: 9\r\n\r\nfile"],
                "to": [f"HTTP/1.0 302 Found\r\nLocation: {rest}\r\n\r\n"],
                "endless": itertools.chain([f"{ok}\r\n"], itertools.repeat("x" * 4096)),
                "drip": itertools.chain([f"{ok}X: "], (time.sleep(0.02) or "x" for _ in itertools.count())),
            }.get(route, ["HTTP/1.0 404 Not Found\r\n\r\nprivate"])
            with contextlib.suppress(ConnectionError):
                for piece in pieces:
                    self.wfile.write(piece.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def test_only_the_named_hosts_are_asked(tree, monkeypatch):
    with host() as (named, asked), host() as (other, unasked):
        assert "does not fetch" in outcome(Access(), f"http://{named}/file") and not asked
        for variable in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(variable, f"http://{other}")
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        access = Access.of(tree / "open", [named])
        for path in ("file", "file?a b=é", "to?/file", f"to?http://{named}/to?file"):
            assert outcome(access, f"HTTP://{named}/{path}") == b"file"
        outside = [
            other,
            f"{named}@{other}",
            f"{other}#@{named}",
            f"{named}/to?http://{other}",
            f"{named}/to?//{other}",
        ]
        for url in (*outside, f"{named}/to?{(tree / 'open/in').as_uri()}#"):
            assert "does not fetch" in outcome(access, f"http://{url}/file")
        assert "does not fetch" in outcome(Access.of(None, "127.0.0.1"), f"http://{other}/file")  # Its port.
        assert not unasked


def test_a_fetch_is_limited():
    with host() as (named, _):
        access = Access.of(None, named)
        assert "redirected more than 3" in outcome(access, f"http://{named}/to?to?to?to?file")
        assert outcome(access, f"http://{named}/absent") == "its host answered with status 404"
        assert "cannot be fetched" in outcome(access, f"http://{named}/cut")
        assert "cannot be fetched" in outcome(access, f"https://{named}/file", seconds=5)
        assert "bytes in all" in outcome(access, f"http://{named}/endless", bytes=10_000)
        assert "seconds in all" in outcome(access, f"http://{named}/drip", seconds=0.2)
        access.read(f"http://{named}/file", left := Allowance(bytes=7))
        with pytest.raises(UserError, match="bytes in all"):
            access.read(f"http://{named}/file", left)


@pytest.mark.parametrize(
    ("folder", "hosts"), [("", ()), (__file__, ()), (None, "http://a.example"), (None, "*"), (None, "a:b")]
)
def test_the_operators_mistakes_are_refused(folder, hosts):
    with pytest.raises(UserError, match=r"media_(folder|hosts)"):
        Access.of(folder, hosts)
