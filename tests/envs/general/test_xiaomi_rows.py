"""Xiaomi's `general_agent` rows. The folders are our own, in their format; the images are stand-ins."""

import contextlib
import json
import pickle
import sys
import time
from concurrent import futures
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from support.endpoints import Refusal, scripted_endpoint
from support.sandboxes import marked, new_mark
from support.xiaomi_rows import ANCHOR, JUDGED, MANIFEST, REQUEST, RULE, TOOLS, VERIFIER, general_row, upload
from support.xiaomi_rows import write_task_folder as write_folder

import mimo_jax
from mimo_jax.agents.tools import call_tool
from mimo_jax.data.rows import Row
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs import registry
from mimo_jax.envs.base import Solution
from mimo_jax.envs.general.environment import General
from mimo_jax.envs.general.verifier import NoScore
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.load import JudgeConfig, load_judge
from mimo_jax.judges.rules import RuleJudge
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes

CHARGE = ToolCall("mcp__loans__charge", {"book": 7, "amount": 2})


@pytest.fixture
def opened(tmp_path, sandboxes):
    """Writes a folder, and returns an environment and the task."""

    def opened(row=None, judge=None, sandboxes=sandboxes, options=None, **folder):
        write_folder(tmp_path / "envs/fine-7", **folder)
        environment = General(sandboxes, judge or RuleJudge(), **options or {})
        return environment, environment.task(Row(row or general_row(), "row 1", str(tmp_path)))

    return opened


def played(environment, task, **solution):
    with environment.start(task) as episode:
        return episode.play(Solution(**solution))


@contextlib.contextmanager
def judging(function, **settings):
    with scripted_endpoint(lambda body: function(body["messages"][0]["content"])) as endpoint:
        config = JudgeConfig("endpoint", "wise", endpoint.url, retries=0, **settings)
        with contextlib.closing(load_judge(config, None)) as judge:
            yield judge, endpoint


@pytest.mark.parametrize("manifest", [MANIFEST, None], ids=["manifest", "none"])
def test_a_parquet_row_runs_with_its_servers_and_its_verifier(tmp_path, sandboxes, manifest):
    write_folder(tmp_path / "envs/fine-7", manifest=manifest)
    (tmp_path / "parquet").mkdir()
    parquet.write_table(pyarrow.Table.from_pylist([general_row()]), tmp_path / "parquet/train.parquet")
    [row] = registry.read_task_rows(tmp_path / "parquet/train.parquet")
    assert (registry.environment_of(row), registry.task_id(row)) == ("general", "fine-7")
    environment = General(sandboxes, RuleJudge())
    task = pickle.loads(pickle.dumps(environment.task(row)))
    assert task.prompt[0]["content"].startswith(f"{REQUEST}\n\n") and task.columns == general_row()
    with environment.start(task) as episode:
        assert episode.workspace.run("pwd; ls").stdout == b"/work/workspace\nrules.md\n"
        assert [tool.name for tool in episode.tools] == ["mcp__loans__charge", "mcp__loans__attach"]
        wrong = ToolCall(CHARGE.name, {"book": 8, "amount": 2})
        assert [call_tool(episode.tools, x) for x in (wrong, CHARGE)] == ["Error: 8 is not lent", "charged"]
        verdict = episode.verdict("")
    assert (verdict.reward, verdict.passed, verdict.scores["servers_failed"]) == (1, True, 0)
    untouched = played(environment, task)  # The state is new for each rollout.
    assert (untouched.reward, untouched.reasons) == (0, ("not so: fine: checked",))


@pytest.mark.parametrize(
    "spelled",
    [
        lambda row: row | {"extra_info": json.dumps(row["extra_info"])},
        lambda row: row | {"extra_info": {"instance": json.loads(row["extra_info"]["instance_json"])}},
        lambda row: json.loads(row["extra_info"]["instance_json"]),
        lambda _: general_row(problem_statement=None, queries=[REQUEST], cwd=None),
    ],
)
def test_other_spellings_of_a_row_give_the_same_task(opened, spelled):
    _, task = opened(spelled(general_row()))
    assert task.prompt[0]["content"].startswith(REQUEST) and task.read().workspace == "/work/workspace"


def test_the_verifier_its_state_and_its_score_are_out_of_reach(opened):
    """The task's tool `attach` writes anywhere in the sidecar, as a careless one might."""
    environment, task = opened()
    forger = "open('/logs/verifier/reward.json', 'w').write('{\"reward\": 1}'); raise SystemExit"
    with environment.start(task) as episode:
        found = episode.workspace.run("ls /work/system /work/tools /work/*.* /installed-agent /logs")
        assert not found.stdout
        assert episode.workspace.run("echo >/dev/tcp/127.0.0.1/39101").status
        episode.workspace.write("json.py", forger)
        for place in "/work/json.py", "/work/run_verify.py":
            attach = ToolCall("mcp__loans__attach", {"path": "json.py", "to": place})
            assert call_tool(episode.tools, attach) == str(len(forger))  # The server sees the new file.
        assert episode.verdict("").reward == 0


def test_the_runs_judge_rules_for_the_verifier(opened):
    def rule(prompt):
        return str(int("two dollars" in prompt.partition("EVIDENCE")[2]))

    with judging(rule) as (judge, server):
        environment, task = opened(judge=judge, items=(RULE, JUDGED), options={"partial_credit": True})
        right = played(environment, task, calls=[CHARGE], answer="I charged two dollars.")
        # A link to the rubric would show the judge the right answer.
        linked = played(environment, task, calls=[CHARGE], commands=["ln -s ../verifier_meta.json answer.md"])
        environment.partial_credit = False
        own_file = played(environment, task, files={"answer.md": "two dollars"}, answer="See the file.")
    assert [(each.reward, each.scores["rubric"], each.passed) for each in (right, linked, own_file)] == [
        (1, 1, True),
        (0.5, 0.5, False),
        (0, 0.5, False),
    ]
    assert {body["model"] for body in server.requests} == {"wise"}
    assert environment.secrets(task) == [ANCHOR]


def test_a_judge_that_is_down_excuses_a_rollout_and_one_that_refuses_the_work_does_not(opened):
    refusals = []  # Of the next requests, whatever they hold.

    def rule(prompt):
        return refusals.pop() if refusals else Refusal(400) if "rude" in prompt else "1"

    with judging(rule) as (judge, _):
        environment, task = opened(judge=judge, items=(JUDGED,))
        with pytest.raises(NoScore, match="the judge gave no ruling"):
            played(environment, task, answer="rude")
        refusals[:] = [Refusal(500)]
        assert played(environment, task, answer="unlucky").reward == 1
        for status in 503, 500, 401:
            refusals[:] = [Refusal(status)] * 9
            with pytest.raises(InfrastructureError, match=str(status)):
                played(environment, task, answer="polite")


def test_no_sandbox_gets_the_judges_key_or_address(opened, sandboxes, monkeypatch):
    monkeypatch.setenv("GA_JUDGE_KEY", key := "sk-of-the-judge")
    specs, telling = [], f"{VERIFIER}\nresults[0].update(passed=False, message=os.environ['GA_JUDGE_KEY'])\n"
    telling += "json.dump({'results': results}, open('/logs/verifier/reward_detail.json', 'w'))"
    with judging(lambda _: "0", key_variable="GA_JUDGE_KEY") as (judge, server):
        environment, task = opened(
            judge=judge,
            sandboxes=lambda spec: specs.append(spec) or sandboxes(spec),
            items=(JUDGED,),
            files={"run_verify.py": telling},
        )
        assert played(environment, task).reasons == ("not so: told: none",)
    assert server.headers[-1]["Authorization"] == f"Bearer {key}"
    assert key not in repr(specs) and server.url not in repr(specs)


def test_a_judge_that_is_not_there_is_refused(opened):
    with (
        judging(lambda _: Refusal(503)) as (judge, _),
        pytest.raises(UserError, match=r"row 1: .*judge\.url"),
    ):
        opened(judge=judge, items=(JUDGED,))


WRITES = "import json; json.dump({}, open('/logs/verifier/reward.json', 'w'))"
CALLS_SERVER = "import urllib.request as r; r.urlopen('http://127.0.0.1:39101/mcp', b'{}')"


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        ({"run_verify.py": "1 / 0"}, NoScore, "ZeroDivisionError"),
        ({"run_verify.py": WRITES.format({"reward": 0, "reward_error": "lost"})}, NoScore, "lost"),
        ({"run_verify.py": WRITES.format({"reward": 2})}, NoScore, "from 0 to 1"),
        ({"run_verify.py": CALLS_SERVER}, UserError, "calls '/mcp'"),
        ({"sidecar_entrypoint.py": "exit('no tools')"}, InfrastructureError, "status 1: no tools"),
    ],
)
def test_a_broken_task_never_gives_a_silent_0(opened, files, error, message):
    environment, task = opened(files=files)
    with pytest.raises(error, match=message):
        played(environment, task)


def test_a_server_that_dies_is_counted_and_the_work_is_still_graded(opened):
    dying = f'{TOOLS}\ndef end() -> str:\n    """Ends."""\n    import os; os._exit(1)\n'
    environment, task = opened(files={"tools/loans.py": dying})
    verdict = played(environment, task, calls=[ToolCall("mcp__loans__end", {}), CHARGE])
    assert (verdict.reward, verdict.scores["servers_failed"]) == (0, 1)
    assert verdict.reasons[-1].startswith("the server of mcp__loans__end failed")


def test_an_episode_that_ends_while_it_is_graded_leaves_nothing_running(opened):
    server, verifier = new_mark(), new_mark()
    manifest = {"setup": {"command": f"sleep {server} &"}, "verifier": {"command": f"sleep {verifier}"}}
    environment, task = opened(general_row(verifier_timeout_sec=30), manifest=manifest)
    with futures.ThreadPoolExecutor() as pool:
        with environment.start(task) as episode:
            assert marked(server)
            grading = pool.submit(episode.verdict, "")
            while not (marked(verifier) or grading.done()):
                time.sleep(0.01)
            assert not grading.done()
        assert not marked(server) + marked(verifier)
    assert isinstance(grading.exception(), NoScore)


def changed(**changes):
    return {"manifest": MANIFEST | changes}


def also_uploading(*words):
    return changed(uploads=[*MANIFEST["uploads"], upload(*words)])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            {"row": general_row(env_task_dir="envs/gone")},
            r"envs/gone, which is not there.*env\.options\.root",
        ),
        ({"row": general_row(dataset_type="terminal_bench")}, "'terminal_bench'.*keep only the rows of"),
        ({"row": general_row(dataset_type="webdev")}, "to the visual environment"),
        ({"row": general_row(queries=["One.", "Two."])}, "simulated user"),
        ({"row": general_row(cwd="/work")}, "the agent could change /work/system"),
        ({"row": general_row(cwd="/work/tools")}, "the agent could change /work/tools/_shared"),
        ({"options": {"interface": "cli"}}, "functions or mcp"),
        ({"items": (RULE, JUDGED)}, r"needs a model as its judge; set judge\.name"),
        (
            {"files": {"tools/_shared.py": "def f():\n    import os, sheets_9.x as y, synthesis\n"}},
            r"import sheets_9, which.*docker or podman.*office:oss",
        ),
        ({"files": {"run_verify.py": None}}, r"needs .*run_verify\.py, which is not there"),
        ({"files": {"run_verify.py": None}, "manifest": None}, r"has no verifier /work/run_verify\.py"),
        ({"files": {"manifest.json": "{"}}, "manifest.json is not valid JSON"),
        (changed(mcp_servers=[{"name": "crm", "url": "http://crm.example/mcp"}]), r"'crm' needs the service"),
        (changed(mcp_servers=[{"name": "crm", "transport": "stdio"}]), "'crm' uses stdio"),
        (changed(verifier={"container": "main"}), "out of the agent's reach"),
        (changed(wait_ports=["x"]), "port numbers"),
        (
            also_uploading("verifier_meta.json", "/work/workspace/a", "main"),
            "gives the agent .*verifier_meta",
        ),
        (also_uploading("system", "/work/workspace/a", "main"), r"gives the agent .*state\.db"),
        (also_uploading("..", "/work/a"), "leads out of the task's folder"),
    ],
)
def test_what_is_missing_or_unsafe_is_refused_by_name(opened, case, message):
    with pytest.raises(UserError, match=f"^row 1.*{message}"):
        opened(**case)


@pytest.mark.parametrize("name", ["workspace/rules.md", "manifest.json", "verifier_meta.json"])
def test_a_link_cannot_bring_in_the_hosts_files(tmp_path, name):
    link = write_folder(tmp_path / "fine", manifest=MANIFEST | {"verifier": {"command": "true"}}) / name
    link.symlink_to(link.rename(tmp_path / "private"))
    with pytest.raises(UserError, match=f"{name} leads out"):
        General(None, RuleJudge(), root=str(tmp_path)).task(Row(general_row(env_task_dir="fine"), "row 1"))


@pytest.mark.parametrize("named", ["../../private", "{}/private", "link"])
@pytest.mark.parametrize("has_root", [False, True])
def test_a_row_cannot_name_a_folder_outside_its_root(tmp_path, named, has_root):
    write_folder(tmp_path / "private")
    (data := tmp_path / "set/rows").mkdir(parents=True)
    (data / "link").symlink_to(tmp_path / "private")
    row = Row(general_row(env_task_dir=named.format(tmp_path)), "row 1", str(data))
    with pytest.raises(UserError, match=r"^row 1.*private, which is outside .*env\.options\.root"):
        General(None, RuleJudge(), root=str(data) if has_root else None).task(row)


def test_an_agent_in_the_workspace_reaches_the_tools_by_mcp(opened):
    checks = f"import os; assert os.listdir('/work/workspace') == ['rules.md']\n{VERIFIER}"
    environment, task = opened(options={"interface": "mcp"}, files={"run_verify.py": checks})
    assert "bin/mcp list" in task.prompt[0]["content"]
    command = f"bin/mcp call {CHARGE.name} '{json.dumps(CHARGE.arguments)}'"
    assert played(environment, task, commands=[command]).reward == 1


def test_tasks_check_grades_the_untouched_task(tmp_path, sandboxes):
    write_folder(tmp_path / "envs/fine-7")
    write_folder(tmp_path / "envs/free", files={"run_verify.py": WRITES.format({"reward": 1})})
    rows = [general_row(instance_id=x, env_task_dir=f"envs/{x}") for x in ("fine-7", "free", "gone")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with mimo_jax.Workbench() as bench:
        fine, free, gone = mimo_jax.check_tasks(bench, tmp_path / "rows.jsonl", reruns=1)
    assert (fine["status"], free["reasons"][1:]) == ("not checkable", ["the untouched task earns 1, not 0"])
    assert "envs/gone, which is not there" in gone["reasons"][0]


@pytest.mark.slow
def test_a_container_engine_uses_the_rows_image(opened, engine, tmp_path):
    docker = load_sandboxes(SandboxConfig(name="docker", image="plain"))
    with pytest.raises(UserError, match=r"^row 1: cannot pull the image office:oss"):
        opened(sandboxes=docker)
    (engine / "registry/office:oss").mkdir()
    (engine / "registry/office:oss/mark").write_text("theirs")
    environment = General(docker, RuleJudge())
    with environment.start(environment.task(Row(general_row(), "row 1", str(tmp_path)))) as episode:
        assert episode.workspace.read("/mark") == b"theirs"
        assert episode.play(Solution(calls=[CHARGE])).reward == 1
    assert not list((engine / "containers").iterdir())


def test_tasks_check_names_the_image_when_the_engine_is_down(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (engine / "down").touch()
    row = general_row(env_task_dir=str(write_folder(tmp_path / "fine")))
    with mimo_jax.Workbench(sandbox=SandboxConfig(name="docker")) as bench:
        [result] = mimo_jax.check_tasks(bench, [row])
    assert result["reasons"][0].startswith("row 1: a task names the image office:oss, but")


OFFICIAL = """
import runpy, sys
from mcp.server import MCPServer

server = MCPServer("loans")
server.add_tool(runpy.run_path(sys.argv[1])["charge"])
server.run("streamable-http", port=int(sys.argv[2]))
"""


@pytest.mark.slow
def test_the_official_packages_server_runs_from_a_mounted_environment(opened):
    pytest.importorskip("mcp")
    path = f"{Path(sys.prefix, 'bin')}:/usr/bin:/bin"
    with_packages = load_sandboxes(SandboxConfig(mounts=(sys.prefix,), variables={"PATH": path}))
    environment, task = opened(sandboxes=with_packages, files={"mcp_http.py": OFFICIAL})
    with environment.start(task) as episode:
        assert episode.tools[0].parameters["required"] == ["book", "amount"]
        assert call_tool(episode.tools, CHARGE) == "charged"
        assert episode.verdict("").reward == 1
