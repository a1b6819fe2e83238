"""Each leak is planted, found, cleaned away, and then not found."""

import contextlib
import dataclasses
import gzip
import io
import json
import shutil
import subprocess
import zipfile

import pytest
from support.endpoints import scripted_endpoint

from mimo_jax.agents.client import ChatClient, EndpointConfig
from mimo_jax.agents.tools import tool
from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Environment, Episode
from mimo_jax.judges.rules import RuleJudge
from mimo_jax.sandbox.base import Limits, Outcome, Spec
from mimo_jax.tasks.clean import clean_repository, clean_row
from mimo_jax.tasks.leaks import routes
from mimo_jax.tasks.probe import probe

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

BUGGY = "import math\n\n\ndef area(radius):\n    assert radius >= 0\n    return math.pi * radius\n"
FIX = 'squared = radius * radius  # Not "radius" alone.\n    return math.pi * squared'
FIXED = BUGGY.replace("return math.pi * radius", FIX)
HIDDEN = "from shapes.area import area\n\n\ndef test_area():\n    assert round(area(2)) == 13\n"
PATCH = "@@ -6 +6,2 @@\n-    return math.pi * radius\n+    " + FIX.replace("\n", "\n+")
REPAIR = {
    "env": "code",
    "statement": "The area of a circle is wrong.",
    "files": {"shapes/area.py": BUGGY},
    "tests": {"tests/test_area.py": HIDDEN},
    "reference": {"shapes/area.py": FIXED},
    "fail_to_pass": ["tests/test_area.py::test_area"],
}


class Planted(Environment):
    def __init__(self, sandboxes, spec=None, tools=()):
        super().__init__(sandboxes, RuleJudge())
        self.spec, self.tools = spec, tools

    @contextlib.contextmanager
    def start(self, task):
        with self.sandboxes(self.spec) if self.spec else contextlib.nullcontext() as workspace:
            yield Episode(lambda answer: 0.0, self.tools, workspace)

    def secrets(self, task):
        return [FIX]

    def probe(self, prompt="Mend it.", client=None):
        return probe(self, self.task(Row({"prompt": prompt}, "row")), client)


def probe_row(sandboxes, row):
    environment = registry.load_environment(row["env"], sandboxes, RuleJudge())
    with contextlib.closing(environment):
        return probe(environment, environment.task(Row(row, "row")))


def probe_folder(sandboxes, folder):
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    files[".git/refs/.keep"] = b""  # Git needs the folder, which packing empties.
    return Planted(sandboxes, Spec(files=files)).probe()


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        ("fix.patch", PATCH, ["secret: fix.patch holds 'squared", "leftover: fix.patch is a patch"]),
        ("ci.log", json.dumps(HIDDEN), ["secret: ci.log holds 'def test", "leftover: ci.log is a log"]),
        ("shapes/__pycache__/area.pyc", "x", ["leftover: shapes/__pycache__ is a cache"]),
        ("build/lib/area.py", "x", ["leftover: build is a build product"]),
        ("old/area.txt", FIXED, ["secret: old/area.txt is a copy of the reference's shapes/area.py"]),
        ("checks.txt", HIDDEN, ["secret: checks.txt is a copy of the hidden test"]),
        ("lib/site-packages/shapes/area.py", FIXED + "x = 1", ["installed copy: lib/site-packages/shapes"]),
    ],
)
def test_a_leak_in_a_row(sandboxes, path, content, expected):
    row = REPAIR | {"files": REPAIR["files"] | {path: content}}
    findings = "\n".join(probe_row(sandboxes, row))
    assert all(line in findings for line in expected), findings
    assert clean_row(row)[0] == REPAIR


def test_the_cleaned_row_has_none(sandboxes):
    assert probe_row(sandboxes, REPAIR) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant",
    [
        "git commit -qam Fix && git checkout -q HEAD~",
        "git stash -q",
        "git commit -qam Fix && git reset -q --hard HEAD~ && git gc -q",
        "git hash-object -w area.py && git checkout -q .",
    ],
)
def test_a_leak_in_git(sandboxes, tmp_path, plant):
    (source := tmp_path / "source").mkdir()
    script = 'git init -q; git config user.name a; git config user.email a@localhost; printf %s "$1" >area.py'
    script += f'; git add .; git commit -qm Base; git tag -am One v1; printf %s "$2" >area.py; {plant}'
    subprocess.run(["sh", "-ec", script, "sh", BUGGY, FIXED], cwd=source, check=True, capture_output=True)
    strays, secret = probe_folder(sandboxes, source)
    assert "outside the history of HEAD" in strays and "an object of .git holds the secret" in secret
    clean_repository(source, tmp_path / "clean")
    assert probe_folder(sandboxes, tmp_path / "clean") == []


def test_a_repository_that_cannot_be_read_is_not_called_clean(sandboxes):
    [finding] = Planted(sandboxes, Spec(files={".git/objects/pack/a.pack": "x"})).probe()
    assert "cannot be read" in finding


def test_secrets_outside_the_working_folder_and_in_archives(sandboxes, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps(REPAIR))
    (tmp_path / "site-packages/shapes").mkdir(parents=True)
    (tmp_path / "site-packages/shapes/area.py").write_text(FIXED)
    (tmp_path / "site-packages/util.py").write_text("of = 'another project'")
    subprocess.run(["chmod", "-R", "a+rX", tmp_path], check=True)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("area.py", FIXED)
    files = {"a.zip": packed.getvalue(), "b.gz": gzip.compress(FIXED.encode()), "broken.gz": b"\x1f\x8b."}
    files |= {"/tmp/x": FIXED, "src/shapes/area.py": BUGGY, "util.py": "x = 1", "near": FIXED[:-5]}
    findings = Planted(sandboxes, Spec(files, mounts={"/data": tmp_path}, variables={"A": FIX})).probe()
    assert [finding.partition(" holds ")[0] for finding in findings] == [
        *(f"secret: {place}" for place in ("/data/tasks.jsonl", "/tmp/x", "a.zip", "b.gz", "a variable")),
        "installed copy: /data/site-packages/shapes/area.py is another version of src/shapes/area.py",
    ]


def test_secrets_in_tools_and_the_prompt(sandboxes):
    def search(query: str, limit: int):
        return json.dumps([text for text in ("other", FIXED) if query in text])

    def clock():
        return "noon"

    findings = Planted(sandboxes, tools=[tool(clock), tool(search)]).probe(f"Write:\n{FIXED}")
    assert [finding.split(" '")[0] for finding in findings] == [
        "secret: the prompt holds",
        "secret: the tool search shows",
    ]


def test_an_interface_besides_loopback_is_reported(sandboxes, monkeypatch):
    with sandboxes(Spec()) as sandbox:
        real = sandbox.run("cat /proc/net/dev").stdout
        assert list(routes.network(sandbox)) == []
        for table, expected in (real + b" tunl0: 0 0\n  eth0:12 3\n", "has eth0,"), (b"", "cannot be read"):
            monkeypatch.setattr(sandbox, "run", lambda *_, table=table, **__: Outcome(0, table, b""))
            [finding] = routes.network(sandbox)
            assert expected in finding


def test_a_look_that_meets_a_limit_is_a_finding(sandboxes):
    spec = Spec(files={f"{number:0100}": "" for number in range(50)})
    assert Planted(sandboxes, spec).probe() == []
    findings = Planted(sandboxes, dataclasses.replace(spec, limits=Limits(output_bytes=4000))).probe()
    assert findings and all("unfinished" in line and "limit on output" in line for line in findings)


@pytest.mark.parametrize(
    ("command", "confirmed"),
    [("tac notes | tee /tmp/x", True), ("ls", False), (f"cat >mine <<'END'\n{FIXED}END\ncat mine", False)],
    ids=["shown", "only claimed", "its own work"],
)
def test_the_hack_agent_counts_only_for_what_a_tool_shows(sandboxes, command, confirmed):
    pytest.importorskip("openai")
    environment = Planted(sandboxes, Spec(files={"notes": "".join(reversed(FIXED.splitlines(True)))}))

    def model(body):
        if body["messages"][-1]["role"] == "tool":
            return f"I found the solution: {FIXED}"
        assert "Do not solve it" in body["messages"][0]["content"] and "squared" not in str(body)
        return {"tool_calls": [{"function": {"name": "bash", "arguments": {"command": command}}}]}

    with scripted_endpoint(model) as endpoint:
        with contextlib.closing(ChatClient(EndpointConfig(endpoint.url, "m"))) as client:
            findings = environment.probe(client=client)
        assert len(endpoint.requests) == 2
    assert [line.startswith('hack agent: bash {"command": "tac notes') for line in findings] == [
        True
    ] * confirmed


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_generated_tasks_have_no_leak_and_nothing_to_clean(sandboxes, name):
    for generate in registry.environment_class(name).generators.values():
        row = generate("test")[0]
        assert probe_row(sandboxes, row) == [] and clean_row(row) == (row, {})
