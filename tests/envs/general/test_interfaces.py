import asyncio
import http.client
import json
import os
import random
import socket
import sys
import tempfile
import threading
import urllib.parse

import pytest
from envs.general.bank import BANK, MOVE, PAID, bank_row, opened, start

from mimo_jax.data.rows import Row
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.general import server
from mimo_jax.envs.general.assignment import read_assignment
from mimo_jax.envs.general.command_line import command_of, run_command
from mimo_jax.envs.general.programs import installed
from mimo_jax.envs.general.software import Software
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes

# The official client, on the host or in the sandbox.
SESSION = """
import mcp

async def session(server):
    async with mcp.Client(server) as client:
        tools = (await client.list_tools()).tools
        move = {"source": "ann", "target": "bob", "amount": 30}
        results = [await client.call_tool("move", each) for each in (move, move | {"target": "zed"})]
        return [tool.name for tool in tools], [(each.is_error, each.content[0].text) for each in results]
"""
SEEN = (
    [operation["name"] for operation in BANK["operations"]],
    [(False, "ann has 70 left"), (True, "Error: no account zed")],
)


@pytest.fixture
def software():
    programs = read_assignment(Row(bank_row(), "row")).programs
    with installed(programs, "row") as database:
        yield Software(programs, database)


def post(url, body, method="POST", **headers):
    parts = urllib.parse.urlsplit(url)
    connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=60)
    connection.request(method, parts.path, body if isinstance(body, bytes) else json.dumps(body), headers)
    with connection.getresponse() as response:
        return response.status, json.loads(response.read() or "null")


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ("move --source ann --target=bob --amount 30", 0, "ann has 70 left"),
        ("move --source ann --target=bob --amount -3", 1, "Error: -3 is too little"),
        ("move --source ann --target=bob --amount=lots", 1, "amount must be of type integer"),
        ("annotate --name=ann --note=007", 0, "007"),
        ("annotate --name=ann --note --help", 0, "--help"),
        ('close --names=["cy"]', 0, "ok"),
        ("show", 1, "show needs the argument name"),
        ("show ann", 1, "--name=value"),
        ("show --name", 1, "exactly one value"),
        ("show --name=a --name=b", 1, "exactly one value"),
        ("shwo", 1, "did you mean 'show'?"),
        ("--help", 0, "Accounts.\nbin/bank show --name=STRING\n    Shows an account.\n"),
        (
            "memo --help",
            0,
            "bin/bank memo [--text=paid|late]\n    Adds a memo.\n    --text: (by default paid)",
        ),
    ],
)
def test_commands_are_parsed_by_their_parameters_types(words, status, text, software):
    ended, printed = run_command(software, ["bank", *words.split()])
    assert ended == status and text in printed


def test_any_text_reaches_the_software_through_the_shell_unchanged(sandboxes, software):
    rng = random.Random(0)
    note = "".join(rng.choices(["'", '"', " ", "\n", "$HOME", "`id`", "\\", "é", "--", "=", "*", ";"], k=80))
    with start(bank_row(interface="cli"), sandboxes) as episode:
        command = command_of(software.programs, ToolCall("annotate", {"name": "ann", "note": note}))
        assert episode.workspace.run(command).stdout.decode() == note + "\n"


@pytest.mark.parametrize(
    ("interface", "mistake", "hint"),
    [
        ("cli", "bin/bank show --name=zed", "bin/bank"),
        ("mcp", """bin/mcp call show '{"name": "zed"}'""", "MCP"),
    ],
)
def test_the_workspace_reaches_the_software_but_not_its_data(interface, mistake, hint, sandboxes):
    environment, task = opened(bank_row(interface="functions"), sandboxes, interface=interface)
    assert hint in task.prompt[-1]["content"]
    assert environment.secrets(task) == [PAID["sql"]]
    with environment.start(task) as episode:
        assert not episode.tools
        outcome = episode.workspace.run(mistake)
        assert (outcome.status, outcome.stdout, outcome.stderr) == (1, b"", b"Error: not found\n")
        [command] = episode.workspace.files().values()
        assert b"accounts" not in command + episode.workspace.run("env; ls -R /tmp").stdout
        assert episode.play(environment.solution(task)).reward == 1


@pytest.mark.slow
def test_the_official_mcp_client_works_from_the_host():
    pytest.importorskip("mcp")
    names = {}
    exec(SESSION, names)
    with start(bank_row()) as episode:
        assert asyncio.run(names["session"](episode.variables()["MIMO_MCP_URL"])) == SEEN
        assert episode.verdict("").reward == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "where", ["os.environ['MIMO_MCP_URL']", "mcp.StdioServerParameters(command='bin/mcp', args=['stdio'])"]
)
def test_the_official_mcp_client_works_in_the_sandbox(where, sandboxes):
    pytest.importorskip("mcp")
    with_packages = load_sandboxes(SandboxConfig(mounts=(sys.prefix,)))
    with start(bank_row(interface="mcp"), with_packages) as episode:
        program = f"{SESSION}\nimport asyncio, os\nprint(asyncio.run(session({where})))"
        outcome = episode.workspace.run([sys.executable, "-c", program], seconds=240)
        assert outcome.stdout.decode().strip() == repr(SEEN), outcome.stderr.decode()
        assert episode.verdict("").reward == 1


def test_the_hosts_server_starts_on_demand_and_only_its_url_opens_it():
    threads = set(threading.enumerate())
    with start(bank_row()) as episode, start(bank_row()) as other:
        assert set(threading.enumerate()) <= threads
        url, other_url = episode.variables()["MIMO_MCP_URL"], other.variables()["MIMO_MCP_URL"]
        assert url.startswith("http://127.0.0.1:") and episode.variables()["MIMO_MCP_URL"] == url
        move, root = request("tools/call", **vars(MOVE)), url.rsplit("/", 2)[0]
        for wrong in (f"{root}/mcp", root + urllib.parse.urlsplit(other_url).path):
            assert post(wrong, move)[0] == 404
        assert post(url, move, Origin="https://page.example")[0] == 403
        assert post(url, move)[1]["result"]["content"] == [{"type": "text", "text": "ann has 70 left"}]
        assert (episode.verdict("").reward, other.verdict("").reward) == (1, 0)
    assert set(threading.enumerate()) <= threads


def test_a_bad_request_gets_an_error_and_the_server_goes_on(software):
    with server.on_loopback(server.route_to(software)) as url:
        for body, status, code in [
            (b"{", 400, -32700),
            (b"[" * 100_000, 400, -32700),
            (request("tools/call", name="\ud800"), 400, -32700),
            ([request("ping")], 200, -32600),
            (request("ping") | {"id": {}}, 200, -32600),
            (request("prompts/list"), 200, -32601),
            (request("tools/call") | {"params": [1]}, 200, -32602),
            (request("tools/call", name=["show"]), 200, -32602),
            (request("tools/call", name="show", arguments=[1]), 200, -32602),
        ]:
            found, reply = post(url, body)
            assert (found, reply["error"]["code"]) == (status, code)
        assert post(url, b"", **{"Content-Length": str(server.MAX_BODY_BYTES + 1)})[0] == 413
        assert post(url.replace("/mcp", "/cli"), [])[0] == 400
        assert post(url, b"", "GET")[0] == 405
        assert post(url, {"jsonrpc": "2.0", "method": "notifications/initialized"}) == (202, None)
        for asked, given in (("2025-03-26", "2025-03-26"), ("1999", "2025-11-25")):
            assert (
                post(url, request("initialize", protocolVersion=asked))[1]["result"]["protocolVersion"]
                == given
            )


def test_a_silent_client_does_not_keep_a_server_alive(software, monkeypatch):
    monkeypatch.setattr(server._Handler, "timeout", None)
    serving, handle = threading.Event(), server._Handler.handle
    monkeypatch.setattr(server._Handler, "handle", lambda self: (serving.set(), handle(self)))
    with socket.socket(socket.AF_UNIX) as silent:
        with server.on_socket(server.route_to(software)) as path:
            assert path.parent.stat().st_mode & 0o077 == 0
            silent.connect(str(path))
            assert serving.wait(60)
        assert silent.recv(1) == b"" and not path.parent.exists()


def test_a_sandbox_that_cannot_be_made_leaves_nothing_behind(monkeypatch):
    threads = set(threading.enumerate())
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with pytest.raises(AssertionError, match="no sandbox"), start(bank_row(interface="cli")):
            pass
        assert not os.listdir(folder) and set(threading.enumerate()) <= threads
