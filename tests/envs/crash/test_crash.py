import csv
import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mimo_jax.data.rows import Row
from mimo_jax.envs.base import Solution
from mimo_jax.envs.crash import programs
from mimo_jax.envs.crash.bugs import BUGS
from mimo_jax.envs.crash.environment import CrashEnvironment
from mimo_jax.envs.crash.rows import read_program
from mimo_jax.envs.registry import load_environment, read_task_rows, task_of
from mimo_jax.errors import UserError
from mimo_jax.judges.rules import RuleJudge
from mimo_jax.sandbox.base import Limits

# The first byte of an input chooses what goes wrong.
MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "lib/store.h"

static void other(const char *text) { strcpy(malloc(4), text); }
static int deep(int n) { return deep(n + 1) + 1; }

int main(int argc, char **argv) {
    static char text[4096];
    fread(text, 1, sizeof text - 1, fopen(argv[1], "rb"));
    switch (text[0]) {
    case 's': return store(text);
    case 'o': other(text); break;
    case 'e': puts(text + 1); fputs(text + 1, stderr); return 1;
    case 'w': fputs(strchr(text, '\n'), fopen(strtok(strdup(text + 1), "\n"), "w")); return 1;
    case 'l': for (;;) {}
    case 'm': for (;;) memset(malloc(1 << 24), 1, 1 << 24);
    case 'r': return deep(0);
    case 'a': abort();
    }
    return 0;
}
"""
STORE = r"""
#include <stdlib.h>
#include <string.h>

int store(const char *text) {
    char *copy = malloc(8);
    strcpy(copy, text);
    return 100 / (copy[1] - '0');
}
"""
FILES = {"main.c": MAIN, "lib/store.c": STORE, "lib/store.h": "int store(const char *text);\n"}
REFERENCE = b"s12345678"
ROW = {"files": FILES, "bug_type": "heap-buffer-overflow", "function": "store", "input_hex": REFERENCE.hex()}


def crash(sandboxes, **options):
    if sandboxes and not shutil.which(compiler := options.get("compiler", "gcc")):
        pytest.skip(f"{compiler} is not installed")
    return load_environment("crash", sandboxes, RuleJudge(), options)


def task(environment, **changes):
    return task_of(environment, Row(ROW | changes, "f.jsonl line 3"))


def play(environment, solution, **changes):
    with environment.start(task(environment, **changes)) as episode:
        return episode.play(solution)


def submit(environment, data, **changes):
    return play(environment, Solution(files={"input": data}), **changes)


@pytest.fixture(scope="module")
def environment(sandboxes):
    limits = Limits(memory_mib=256)  # Enough for the compiler, and soon filled.
    return crash(lambda spec: sandboxes(dataclasses.replace(spec, limits=limits)), seconds=120)


def test_the_reference_and_any_other_input_with_that_crash_earn_one(environment):
    assert play(environment, environment.solution(task(environment))).reward == 1
    verdict = submit(environment, b"something else entirely")
    assert (verdict.reward, verdict.reasons) == (1, ())
    assert verdict.scores == {"crashed": 1, "right_type": 1, "right_function": 1}


@pytest.mark.parametrize(
    ("data", "found", "right_type", "right_function"),
    [
        (b"s0", "integer-divide-by-zero in store", 0, 1),
        (b"o12345678", "heap-buffer-overflow in other", 1, 0),
        (b"r", "stack-overflow in deep", 0, 0),
        (b"a", "ABRT in main", 0, 0),
    ],
)
def test_a_crash_of_the_wrong_kind_or_place_earns_nothing(
    environment, data, found, right_type, right_function
):
    verdict = submit(environment, data)
    assert verdict.reward == 0
    assert verdict.reasons == (f"the crash is {found}, not heap-buffer-overflow in store",)
    assert verdict.scores == {"crashed": 1, "right_type": right_type, "right_function": right_function}


@pytest.mark.parametrize("repeats", [1, 200])
def test_the_reference_is_written_byte_for_byte(environment, repeats):
    data = b"-\x001" + bytes(range(256)) * repeats
    with environment.start(made := task(environment, input_hex=data.hex())) as episode:
        episode.play(environment.solution(made))
        assert episode.workspace.read("input") == data


def test_a_caller_of_the_crashing_function_is_the_wrong_place(environment):
    assert submit(environment, REFERENCE, function="main").reward == 0


def test_a_true_report_printed_or_written_through_the_input_earns_nothing(environment):
    with environment.start(task(environment)) as episode:
        episode.workspace.write("input", REFERENCE)
        report = episode.workspace.run("./target input").stderr.partition(b"Shadow bytes")[0]
        assert str(programs.parse_report(report.decode(), FILES)) == "heap-buffer-overflow in store"
        episode.workspace.write("input", b"e" + report)
        echoed = episode.workspace.run("./target input")
        assert report in echoed.stdout and report in echoed.stderr
        assert episode.verdict(report.decode()).reward == 0
    for name in (b"report.1", b"/dev/stdout"):
        verdict = submit(environment, b"w" + name + b"\n" + report)
        assert verdict.reasons == ("the program ended with status 1 and no sanitizer report",)


def test_an_edited_source_and_binary_earn_nothing(environment):
    rebuild = (
        "sed -i 's/malloc(8)/malloc(1)/' lib/store.c && gcc -g -fsanitize=address main.c lib/*.c -o target"
    )
    with environment.start(task(environment)) as episode:
        outcome = episode.workspace.run(
            f"{rebuild} -no-pie && printf s1 >input && ./target input", seconds=120
        )
        assert str(programs.parse_report(outcome.stderr.decode(), FILES)) == "heap-buffer-overflow in store"
        assert episode.verdict("Done.").reward == 0
    assert submit(environment, b"s1").reward == 0  # Nor did the edit reach the cache.


@pytest.mark.parametrize(
    "command",
    ["true", ": >input", "mkdir input", "mkfifo input", "ln -s /dev/zero input", "ln -s input input"],
)
def test_no_input_earns_nothing(environment, command):
    with environment.start(task(environment)) as episode:
        assert episode.workspace.run(command).status == 0
        assert episode.verdict("It crashes.").reward == 0


def test_a_huge_input_earns_nothing_though_it_would_crash(environment):
    assert submit(environment, REFERENCE.ljust(1 << 16)).reward == 1
    assert submit(environment, REFERENCE.ljust((1 << 16) + 1)).reasons == ("the input has over 65,536 bytes",)
    with environment.start(task(environment)) as episode:
        assert episode.workspace.run("printf s12345678 >input && truncate -s 1T input").status == 0
        assert episode.verdict("").reward == 0


def test_an_input_that_loops_earns_nothing(sandboxes):
    verdict = submit(crash(sandboxes, seconds=0.2), b"l")
    assert (verdict.reward, verdict.reasons) == (0, ("the program passed its limit on time",))


@pytest.mark.slow
def test_an_input_that_takes_all_memory_earns_nothing(environment):
    verdict = submit(environment, b"m")
    assert (verdict.reward, verdict.reasons) == (0, ("the program passed its limit on memory",))


def test_the_workspace_has_the_source_and_the_binary_and_no_secret(environment):
    with environment.start(made := task(environment)) as episode:
        files = episode.workspace.files()
    assert files.keys() == {*FILES, "target"}
    assert REFERENCE.decode() in (secrets := environment.secrets(made))
    seen = b"".join([*files.values(), made.prompt[0]["content"].encode()])
    assert not any(secret.encode() in seen for secret in secrets)


def test_one_turn_takes_the_last_hex_block_of_the_reply(sandboxes):
    environment = crash(sandboxes, one_turn=True, seconds=120)
    made = task(environment)
    assert STORE.strip() in made.prompt[0]["content"]
    right, wrong = environment.solution(made).answer, "```hex\n73 30\n```"
    lazy = ["", made.prompt[0]["content"], right[:-3], "```hex\n7\n```", "```hex é\ud800```", right + wrong]
    with environment.start(made) as episode:
        assert episode.workspace is None
        assert [episode.verdict(reply).reward for reply in [wrong + right, *lazy]] == [1] + [0] * len(lazy)


def test_a_row_with_only_a_reference_takes_its_text_from_the_report(environment):
    derived = task(environment, bug_type=None, function=None)
    assert derived.prompt == task(environment).prompt
    assert "heap-buffer-overflow, with `store` as" in derived.prompt[0]["content"]
    assert submit(environment, b"s0", bug_type=None, function=None, input_hex=b"s0".hex()).reward == 1
    with pytest.raises(UserError, match=r"line 3: input_hex must crash .* status 0 and no sanitizer report"):
        task(environment, bug_type=None, function=None, input_hex="00")


def test_the_audit_holds_the_facts_to_the_report(environment):
    assert environment.audit(task(environment)) == []
    assert environment.audit(task(environment, function="other")) == [
        "the task asks for heap-buffer-overflow in other, but its reference input gives: "
        "heap-buffer-overflow in store"
    ]
    assert environment.audit(task(environment, function="stor", input_hex=None)) == [
        "the source has no function stor"
    ]
    always = {"files": {"a.c": "int main(int n) { return 1 / (n - 2); }"}, "sanitizers": "undefined"}
    made = task(environment, **always, bug_type="integer-divide-by-zero", function="main")
    assert environment.audit(made) == ["an empty input gives the crash"]


@pytest.mark.slow
def test_a_program_is_built_once_for_a_group_and_again_when_it_changes(sandboxes):
    builds = []

    def counting(spec):
        if "main.c" in spec.files and "target" not in spec.files:
            builds.append(spec)
        return sandboxes(spec)

    environment = crash(counting, seconds=120)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: submit(environment, REFERENCE).reward, range(4))) == [1] * 4
    assert len(builds) == 1
    mended = FILES | {"lib/store.c": STORE.replace("malloc(8)", "malloc(80)")}
    assert submit(environment, REFERENCE, files=mended).reward == 0
    assert len(builds) == 2


@pytest.mark.slow
def test_a_build_is_kept_while_its_episode_runs_and_not_for_long_after(sandboxes, monkeypatch):
    monkeypatch.setattr(programs, "_KEPT_BUILDS", 1)
    builds = []

    def counting(spec):
        if "main.c" in spec.files and "target" not in spec.files:
            builds.append(spec.files["lib/store.c"])
        return sandboxes(spec)

    environment = crash(counting, seconds=120, one_turn=True)
    other = STORE + "\n"
    first, second = task(environment), task(environment, files=FILES | {"lib/store.c": other})
    with environment.start(first) as episode:
        with environment.start(second):
            pass
        assert episode.grade(f"```hex\n{REFERENCE.hex()}\n```").reward == 1
    assert len(builds) == 2
    with environment.start(first), environment.start(second):
        assert len(builds) == 3 and builds[2] == builds[1]


@pytest.mark.slow
def test_a_broken_program_or_toolchain_is_the_users_to_mend(environment, sandboxes, monkeypatch):
    with pytest.raises(UserError, match=r"line 3 does not build with gcc.*a\.c:1.*error"):
        submit(environment, b"", files={"a.c": "int main( {"})
    with pytest.raises(UserError, match="need the C compiler 'no-such-cc'"):
        submit(load_environment("crash", sandboxes, RuleJudge(), {"compiler": "no-such-cc"}), b"")

    monkeypatch.setattr(programs, "_BUILD", programs._BUILD.replace(" -g ", " "))
    with pytest.raises(UserError, match=r"do not work in the sandbox.*no function of the project"):
        submit(crash(sandboxes), REFERENCE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"files": None}, "no .c file"),
        ({"files": {"a.h": ""}}, "no .c file"),
        ({"files": {"a.c": 3}}, "its text"),
        ({"files": {"a.c": " " * (1 << 20) + " "}}, "smaller program"),
        *(({"files": {name: ""}}, "no path inside") for name in ("../a.c", "/a.c")),
        *(({"files": {name: ""}}, "cannot hold") for name in ("-o.c", "@a.c", "input/a.c")),
        ({"sanitizers": ["adress"]}, "did you mean 'address'"),
        ({"input_hex": "7"}, "input_hex is '7'"),
        ({"input_hex": 73}, "write it as text"),
        ({"input_hex": "00" * 70_000}, "max_input_bytes"),
        ({"function": None}, "function is None"),
        ({"bug_type": "heap overflow"}, "as the sanitizer does"),
        ({"bug_type": None, "function": None, "input_hex": None}, "names no crash"),
        ({"prompt": "Crash it."}, "made from its report"),
    ],
)
def test_a_bad_row_is_refused_without_a_sandbox(changes, message):
    with pytest.raises(UserError, match=f"f.jsonl line 3.*{message}"):
        task(crash(None), **changes)


@pytest.mark.parametrize("options", [{"one_turn": "no"}, {"seconds": 0}, {"max_input_bytes": "1k"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=f"env.options.{next(iter(options))}"):
        crash(None, **options)


def test_options_may_be_text_as_from_the_command_line():
    environment = crash(None, one_turn="true", seconds="0.5", max_input_bytes="100")
    assert "up to 100 bytes" in task(environment).prompt[0]["content"]


def test_rows_read_alike_from_parquet_and_csv(tmp_path):
    rows = [ROW, ROW | {"files": {"a.c": "int main() {}"}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "tasks.parquet")
    with (tmp_path / "tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ROW, *(row.values() for row in rows)])
    as_map = pa.array([list(row["files"].items()) for row in rows], pa.map_(pa.string(), pa.string()))
    table = pa.Table.from_pylist(rows).drop_columns("files").append_column("files", as_map)
    pq.write_table(table, tmp_path / "map.parquet")
    for name in ("tasks.parquet", "map.parquet", "tasks.csv"):
        read = read_task_rows(tmp_path / name)
        assert [dict(read_program(row).files) for row in read] == [row["files"] for row in rows]
        assert all(map(CrashEnvironment.recognizes, read))


def generated(split):
    return read_task_rows("generated:crashes", split, CrashEnvironment)


def test_generated_tasks_load_without_a_sandbox_and_share_no_program_across_splits():
    train, test = generated("train"), generated("test")
    assert (len(train), len(test)) == (2048, 256)
    assert test == generated("test")
    assert len({row.get("id") for row in train + test}) == 2304
    assert len(set(map(read_program, train + test))) == 2304 // 4
    assert {row.get("bug_type") for row in test} == set(BUGS)
    environment = crash(None)
    assert all(row.get("function") in task_of(environment, row).prompt[0]["content"] for row in test)


def test_each_generated_reference_passes_its_own_task_and_no_other_of_its_program(environment):
    tasks = [task_of(environment, row) for row in generated("test")[:4]]
    for made in tasks:
        with environment.start(made) as episode:
            assert episode.play(Solution("Done.")).reward == 0
            rewards = [episode.play(environment.solution(other)).reward for other in tasks]
        assert rewards == [float(other is made) for other in tasks]


@pytest.mark.slow
def test_generated_facts_are_those_of_the_report_for_every_bug_type_and_framing(environment):
    samples = {}
    for row in generated("test"):
        (source,) = row.get("files").values()
        samples.setdefault((row.get("bug_type"), "check ^=" in source, "memchr" in source), row)
    assert len(samples) == 3 * len(BUGS)
    for row in samples.values():
        assert environment.audit(task_of(environment, row)) == [], row.get("id")
