"""What every kind of sandbox does alike."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import wait_for
from support.sandboxes import marked, new_mark

from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox.base import BadFiles, Limits, Outcome, Spec


def test_commands_get_their_files_variables_and_input(every_kind):
    files = {
        "bin/greet": '#!/bin/sh\necho "$A $B $1"; cat; echo oh >/dev/stderr; exit 3',
        "é/data": b"\0\xff",
    }
    spec = Spec(files=files, executables=frozenset({"bin/greet"}), variables={"A": "a", "B": "lost"})
    with every_kind(spec) as sandbox:
        outcome = sandbox.run(["bin/greet", "$(x) 'y'"], stdin=b"in", variables={"B": "b c"})
        assert outcome == Outcome(3, b"a b c $(x) 'y'\nin", b"oh\n")
        assert sandbox.run("cat é/data && [[ -x bin/greet && ! -x é/data ]]") == Outcome(0, b"\0\xff", b"")
        assert sandbox.run("kill -SEGV $$").status == 139
        assert sandbox.run("yes | head -1") == Outcome(0, b"y\n", b"")


def test_further_folders_can_be_written_inside_one_another(isolating):
    spec = Spec(files={"/work/a": "1", "b": "2"}, workdir="/work/inner", folders=("/logs/deep", "/work"))
    with isolating(spec) as sandbox:
        assert sandbox.run("cat ../a b >/logs/deep/c && cp b /work/d").status == 0
        assert (sandbox.read("/logs/deep/c"), sandbox.files()) == (b"12", {"b": b"2"})


def test_files_last_until_reset(every_kind):
    with every_kind(Spec(files={"kept": "1", "run": "#!/bin/sh"}, executables=frozenset({"run"}))) as sandbox:
        sandbox.write("new/deep/file", "2")
        sandbox.write("run", "#!/bin/sh\necho 3 >made; ln made linked")
        sandbox.write("/workspace/kept", None)
        sandbox.write("never there", None)
        assert sandbox.run('./run && rm run && touch "$HOME/x" "${TMPDIR:-/tmp}/y"').status == 0
        assert sandbox.files() == {"linked": b"3\n", "made": b"3\n", "new/deep/file": b"2"}
        assert sandbox.read("new/../made") == b"3\n"
        with pytest.raises(FileNotFoundError):
            sandbox.read("kept")
        with pytest.raises(IsADirectoryError):
            sandbox.write("new", "text")
        sandbox.reset()
        assert sandbox.files() == {"kept": b"1", "run": b"#!/bin/sh"}
        assert sandbox.run('ls "${TMPDIR:-/tmp}/y"').status != 0


def test_any_names_and_contents_come_back_as_they_went(every_kind):
    chance = random.Random(0)
    letters = ["a", "é", " ", "\n", "-", "$(x)", "'", '"', "*", "\\", "\udcff", "日"]

    def name(number):
        return "/".join("".join(chance.choices(letters, k=3)) for _ in range(1 + number % 3)) + str(number)

    files = {name(number): chance.randbytes(chance.choice([0, 5, 200_000])) for number in range(20)}
    later = dict(list(files.items())[:3])
    with every_kind(Spec(files={key: files[key] for key in files.keys() - later})) as sandbox:
        for path, content in later.items():
            sandbox.write(path, content)
            assert sandbox.read(path) == content
        assert sandbox.files() == files


def test_a_dialogue_in_lines(every_kind):
    with every_kind(Spec()) as sandbox:
        process = sandbox.start('while read -r line; do echo "<$line>"; done; printf rest')
        process.send(b"a\nb\n")
        assert (process.readline(), process.readline()) == (b"<a>\n", b"<b>\n")
        assert sandbox.run("echo beside").stdout == b"beside\n"
        process.send(b"c\n")
        assert process.finish() == process.finish() == Outcome(0, b"<c>\nrest", b"")
        process.send(b"too late")

        silent = sandbox.start("sleep 100")
        silent.send(b"x" * 1_000_000)  # More than a pipe holds, and never read.
        assert silent.readline(seconds=0.05) == b""
        assert silent.finish().limit == "time"


def test_large_input_and_output_pass_at_once(every_kind):
    data = random.Random(0).randbytes(1 << 20)
    with every_kind(Spec()) as sandbox:
        assert sandbox.run(["cat"], stdin=data) == Outcome(0, data, b"")


def test_a_command_that_cannot_start_fails_as_a_command(every_kind):
    with every_kind(Spec(files={"plain": "x"})) as sandbox:
        assert sandbox.run(["no-such-program"]).status == 127
        for command in ["./plain"], [], "echo \0", "echo " + "x" * 3_000_000:
            outcome = sandbox.run(command)
            assert outcome.status in (126, 127) and outcome.stderr
        assert sandbox.run("echo \ud800").stdout == b"?\n"


def test_what_a_policy_leaves_is_read_safely_or_refused(every_kind, open_folder):
    (secret := open_folder / "secret").write_text("of the host")
    with every_kind(Spec(limits=Limits(disk_mib=4))) as sandbox:
        made = f"ln -s {secret} link; ln -s {open_folder} folder; ln -s loop loop; ln -s /dev/zero zero"
        sandbox.run(f"{made}; mkfifo fifo; mkdir -p a/b; echo x >a/b/c; chmod 000 a/b/c a/b a")
        assert sandbox.files() == {"a/b/c": b"x\n"}
        assert sandbox.read("a/b/c") == b"x\n"
        assert sandbox.run("stat -c %a a").stdout == b"0\n"
        for path in "link", "folder/secret", "loop", "zero", "fifo", "a", "", "a\0", "x" * 300, "a/" * 3000:
            with pytest.raises(OSError):
                sandbox.read(path)
        with pytest.raises(OSError):
            sandbox.write("folder/secret", "changed")
        for path in "link", "fifo", "a/b/c":
            sandbox.write(path, "changed")
        assert sandbox.files() == dict.fromkeys(["a/b/c", "fifo", "link"], b"changed")

        sandbox.run("truncate -s 3M sparse; ln sparse again; truncate -s 5M larger")
        for refused in sandbox.files, lambda: sandbox.read("larger"):
            with pytest.raises(OSError, match="limit"):
                refused()
        sandbox.write("larger", None)
        with pytest.raises(OSError, match="limit"):
            sandbox.files()
    assert secret.read_text() == "of the host"


def test_a_later_file_stands_over_one_in_its_way(every_kind):
    with every_kind(Spec(files={"tests": "x", "a/b": "x", "tests/t.py": "1", "a": "2"})) as sandbox:
        assert sandbox.files() == {"a": b"2", "tests/t.py": b"1"}
    for name in "a\0", "x" * 300:
        with pytest.raises(BadFiles) as raised:
            every_kind(Spec(files={name: ""}))
        assert isinstance(raised.value, OSError) and isinstance(raised.value, UserError)


def test_killing_one_command_spares_another(every_kind):
    mark = new_mark()
    with every_kind(Spec()) as sandbox:
        other, process = sandbox.start(["cat"]), sandbox.start(f"sleep {mark} & echo up; wait")
        assert process.readline() == b"up\n"
        process.kill()
        assert (process.finish().status, process.finish().limit) == (137, None)
        wait_for(lambda: not marked(mark), seconds=30)
        other.send(b"still here")
        assert other.finish() == Outcome(0, b"still here", b"")


@pytest.mark.parametrize(
    "restless",
    [
        'exec "$0"',
        "for _ in 1 2 3 4 5 6 7 8 9 10; do sleep 300 & sleep 0.002; done; wait",
        '[ $# = 15 ] && exec sleep 300; "$0" "$@" again &',
    ],
)
def test_a_kill_reaches_processes_that_are_starting_others(every_kind, restless):
    spec = Spec(files={"restless": f"#!/bin/sh\n{restless}"}, executables=frozenset({"restless"}))
    with every_kind(spec) as sandbox:
        sandbox.run("mkfifo held")
        for _ in range(3):
            witness = sandbox.start(["cat", "held"])  # It ends when no process holds the pipe any more.
            process = sandbox.start("exec 3>held; for _ in 1 2 3 4; do ./restless & done; echo up; cat")
            assert process.readline() == b"up\n"
            process.kill()
            assert witness.finish() == Outcome(0, b"", b"")


def test_a_job_that_execs_faster_than_its_variables_are_read_is_not_disturbed(every_kind):
    files = {"restless": '#!/bin/sh\n[ -e enough ] && exec echo spared; exec "$0"'}
    variables = {f"V{n}": "v" * 2000 for n in range(30)}
    with every_kind(Spec(files=files, executables=frozenset(files), variables=variables)) as sandbox:
        other = sandbox.start("set -m; echo up; ./restless; echo $?")  # Job control would notice a pause.
        assert other.readline() == b"up\n"
        for command in "true", "touch enough":
            assert sandbox.run(command).status == 0
        assert other.finish().stdout == b"spared\n0\n"


def test_a_kill_reaches_a_process_whose_first_thread_has_ended(isolating):
    program = """
import ctypes, threading, time
def linger():
    while ") Z " not in open("/proc/self/stat").read():
        time.sleep(0.01)
    print("up", flush=True)
    time.sleep(300)
threading.Thread(target=linger).start()
ctypes.CDLL(None).pthread_exit(0)
"""
    with isolating(Spec(files={"linger.py": program})) as sandbox:
        sandbox.run("mkfifo held")
        witness, process = sandbox.start(["cat", "held"]), sandbox.start("python3 linger.py 3>held & wait")
        assert process.readline() == b"up\n"
        process.kill()
        assert witness.finish() == Outcome(0, b"", b"")


def test_a_process_with_no_name_and_many_variables_is_spared(every_kind):
    with every_kind(Spec()) as sandbox:
        other = sandbox.start('exec -a "" cat', variables={"A": "a" * 100_000})
        other.send(b"up\n")
        assert other.readline() == b"up\n"
        assert sandbox.run("true").status == 0
        assert other.finish() == Outcome(0, b"", b"")


def test_close_ends_another_threads_command_and_frees_everything(every_kind):
    every_kind(Spec()).close()
    descriptors, threads, mark = os.listdir("/proc/self/fd"), threading.active_count(), new_mark()
    sandbox = every_kind(Spec())
    process = sandbox.start(f"sleep {mark} & echo up; wait", seconds=600)
    process.readline()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(process.finish)
        sandbox.close()
        assert waiting.result(60).status == 137
    sandbox.close()
    wait_for(lambda: not marked(mark) and threading.active_count() <= threads, seconds=30)
    assert set(os.listdir("/proc/self/fd")) <= set(descriptors)
    with pytest.raises(InfrastructureError, match="closed"):
        sandbox.run("true")
    with pytest.raises(OSError):
        sandbox.files()


def test_a_sandbox_outlives_the_thread_that_made_it(every_kind):
    with ThreadPoolExecutor(3) as pool:
        made = list(pool.map(lambda n: every_kind(Spec(files={"n": str(n)})), range(3)))
    for number, sandbox in enumerate(made):
        with sandbox:
            assert sandbox.run("cat n").stdout == b"%d" % number
