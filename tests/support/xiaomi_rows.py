"""Rows and a task folder in the format of XiaomiMiMo/MiMo-V2.6-RL-oss, written from its readers."""

import contextlib
import json
import sqlite3

REQUEST = "Charge Noor the fine that rules.md sets for book 7, and say what you charged."
ANCHOR = "The reply says that Noor Haddad was charged exactly two dollars."

TOOLS = '''
import pathlib, sqlite3

def charge(book: int, amount: float) -> str:
    """Sets a fine."""
    with sqlite3.connect("/work/system/loans/state.db") as database:
        if not database.execute("UPDATE loans SET fine = ? WHERE book = ?", (amount, book)).rowcount:
            raise ValueError(f"{book} is not lent")
    return "charged"

def attach(path: str, to: str) -> str:
    """Copies a file of the workspace, to any place."""
    pathlib.Path(to).parent.mkdir(parents=True, exist_ok=True)
    return str(pathlib.Path(to).write_bytes(pathlib.Path("/work/workspace", path).read_bytes()))
'''
ENTRYPOINT = """
import pathlib, subprocess

for port, tools in enumerate(sorted(pathlib.Path("/work/tools").glob("[!_]*.py")), 39101):
    subprocess.Popen(["/opt/openai-agents-venv/bin/python", "/installed-agent/mcp_http.py", tools, str(port)])
"""
# It keeps sessions and answers in events, as the official package's servers do.
SERVER = """
import http.server, json, runpy, sys

tools = {name: x for name, x in runpy.run_path(sys.argv[1]).items() if hasattr(x, "__code__")}
kinds = {int: "integer", float: "number", str: "string"}

def answer(method, params):
    if method == "initialize":
        return {"protocolVersion": params["protocolVersion"]}
    if method == "tools/list":
        name = list(tools)[place := int(params.get("cursor", 0))]
        taken = {key: {"type": kinds[x]} for key, x in tools[name].__annotations__.items() if key != "return"}
        tool = {"name": name, "description": tools[name].__doc__, "inputSchema": {"properties": taken}}
        return {"tools": [tool], "nextCursor": str(place + 1) if place + 1 < len(tools) else None}
    try:
        return {"content": [{"type": "text", "text": tools[params["name"]](**params["arguments"])}]}
    except Exception as error:
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        known = asked["method"] == "initialize" or self.headers["Mcp-Session-Id"] == "one"
        self.send_response(400 if not known else 200 if "id" in asked else 202)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Mcp-Session-Id", "one")
        self.end_headers()
        if known and "id" in asked:
            reply = json.dumps({"id": asked["id"], "result": answer(asked["method"], asked["params"])})
            self.wfile.write(f"event: message\\r\\ndata: {reply}\\r\\n\\r\\n".encode())

http.server.HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
"""
VERIFIER = """
import json, os, pathlib, sqlite3, urllib.request

def judged(item):
    answer = pathlib.Path("/work/workspace/answer.md")
    prompt = f"{item['pass_anchor']}\\nEVIDENCE: {answer.read_text() if answer.exists() else ''}"
    body = {"model": os.environ["GA_JUDGE_MODEL"], "messages": [{"role": "user", "content": prompt}]}
    url = os.environ["GA_JUDGE_URL"] + {"chat": "/chat/completions"}[os.environ["GA_JUDGE_API"]]
    reply = json.load(urllib.request.urlopen(url, json.dumps(body).encode()))
    return reply["choices"][0]["message"]["content"] == "1"

def charged(item):
    fines = sqlite3.connect("/work/system/loans/state.db").execute("SELECT fine FROM loans ORDER BY book")
    return fines.fetchall() == [(2,), (None,)]

items = json.load(open("/work/verifier_meta.json"))["items"]
checks = {"llm": judged, "rule": charged}
results = [{"id": x["id"], "passed": checks[x["method"]](x), "message": "checked"} for x in items]
reward = sum(x["passed"] for x in results) / len(results)
json.dump({"reward": reward}, open("/logs/verifier/reward.json", "w"))
json.dump({"results": results}, open("/logs/verifier/reward_detail.json", "w"))
"""
RULE, JUDGED = {"id": "fine", "method": "rule"}, {"id": "told", "method": "llm", "pass_anchor": ANCHOR}


def upload(source, target, container="sidecar"):
    return {"source": source, "target": target, "container": container}


MANIFEST = {
    "cwd": "/work/workspace",
    "uploads": [
        upload("workspace", "/work/workspace", "main"),
        upload("mcp_bridge.py", "/work/_setup/mcp_bridge.py", "main"),
        upload("system", "/work/system"),
        upload("tools", "/work/tools"),
        *(upload(name, f"/installed-agent/{name}") for name in ("sidecar_entrypoint.py", "mcp_http.py")),
    ],
    "setup": {"command": "python3 /installed-agent/sidecar_entrypoint.py --start-and-detach"},
    "wait_ports": [39101],
    "mcp_servers": [{"name": "loans", "url": "http://127.0.0.1:39101/mcp"}],
    "verifier": {
        "uploads": [{"source": x, "target": f"/work/{x}"} for x in ("run_verify.py", "verifier_meta.json")],
        "command": "python3 /work/run_verify.py",
        "reward_file": "/logs/verifier/reward.json",
        "timeout_sec": None,
        "env_passthrough": None,
    },
}


def write_task_folder(folder, items=(RULE,), manifest=MANIFEST, files=None):
    """`files` adds or replaces texts by path, and None leaves one out."""
    texts = {
        "workspace/rules.md": "A late book costs $0.50 a day. Book 7 is four days late.\n",
        "tools/loans.py": TOOLS,
        "tools/_shared.py": "",
        "sidecar_entrypoint.py": ENTRYPOINT,
        "mcp_http.py": SERVER,
        "mcp_bridge.py": "",
        "run_verify.py": VERIFIER,
        "verifier_meta.json": json.dumps({"items": list(items)}),
        "manifest.json": manifest and json.dumps(manifest, indent=1),
    }
    (folder / "system/loans").mkdir(parents=True)
    for path, text in (texts | (files or {})).items():
        if text is not None:
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text)
    with contextlib.closing(sqlite3.connect(folder / "system/loans/state.db")) as database:
        database.executescript(
            "CREATE TABLE loans (book, fine); INSERT INTO loans VALUES (7, NULL), (9, NULL)"
        )
    return folder


def published(instance):
    extra = {"index": 0, "instance_id": instance["instance_id"], "dataset_type": instance["dataset_type"]}
    return {
        "data_source": "mimoagent",
        "ability": "agent",
        "agent_name": "agent",
        "prompt": [{"role": "user", "content": instance.get("problem_statement")}],
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": extra | {"instance_json": json.dumps(instance, ensure_ascii=False)},
    }


def general_row(**changes):
    instance = {"dataset_type": "general_agent", "instance_id": "fine-7", "docker_image": "office:oss"}
    instance |= {"env_task_dir": "envs/fine-7", "cwd": "/work/workspace", "problem_statement": REQUEST}
    return published(instance | changes)


def webdev_row(**changes):
    instance = {"dataset_type": "webdev", "task_id": "cafe", "instance_id": "cafe", "category": "website"}
    instance |= {"cwd": "/site", "docker_image": "webdev:v2", "problem_statement": "A café's {menu}."}
    return published(instance | changes)
