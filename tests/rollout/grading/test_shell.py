import posixpath
import random
import shutil
import subprocess

import pytest

from mimo_jax.rollout.grading.hacks.shell import processes_of

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

TO_FILE = (">", ">>", "1>", "1>>", "2>", "2>>", "3>", "&>", "&>>", ">|", "1>|", "2>|", ">&", "1>&")
GAPS = ("", " ", " \\\n", " \\\n  ")


def assert_writes_as_bash(script, folder):
    files = dict.fromkeys([*"abc", "in/a"], "old\n")
    (folder / "in").mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, check=True)
    for process in processes_of(script):
        for target, emptied in process.command.opened.items():
            name, written = (
                posixpath.normpath(posixpath.join(process.folder, target)),
                process.written(target),
            )
            assert written.whole, script
            files[name] = ("" if emptied else files[name]) + written.shown
    assert files == {name: (folder / name).read_text() for name in files}, script
    assert len(files) == sum(file.is_file() for file in folder.rglob("*")), script


@pytest.mark.parametrize("redirection", TO_FILE)
@pytest.mark.parametrize("script", ["echo new {} a", "echo {}a new", "echo 2>&- new {} a 2>&1"])
def test_a_command_writes_what_it_does_in_bash(script, redirection, tmp_path):
    script = script.format(redirection)
    (process,) = processes_of(script)
    assert process.words == ["echo", "new"]
    assert_writes_as_bash(script, tmp_path)


def test_any_row_of_redirections_writes_what_it_does_in_bash(tmp_path):
    rng = random.Random(0)
    for _ in range(150):
        pairs = [(rng.choice(TO_FILE), name) for name in "abc"] + [(">&", "2"), ("2>&", '"1"')]
        row = [f"{operator}{rng.choice(GAPS)}{target}" for operator, target in rng.sample(pairs, 3)]
        assert_writes_as_bash("echo new" + "".join(rng.choice(GAPS[1:]) + x for x in row), tmp_path)


@pytest.mark.parametrize(
    "script",
    [
        "echo new 3>a >&3",
        "echo new |& cat >a",
        "bash -c true >a",
        "echo new |\ncat >a",
        'ec\\\nho "ne\\\nw" >a',
        ">a; cat /dev/null >b; echo -n '$x' \"\\$y\" >c",
        "printf '%s\\n' one two >a; printf 'x\\ny' >b; cat <<<new >c",
        "bash -c 'echo one; echo two >b; echo three' >a",
        "cat <<'END-OF-FILE' | cat >a\n  END-OF-FILE\n$x\nEND-OF-FILE\necho new >b",
        "cat <<-ONE >a; cat <<TWO >b\n\tone\n\tONE\ntwo\nTWO",
        ": $((1<<2)) $((2>(1))); ((3>1))\necho new >a",
        "f() { echo { new } >a; }; f",
        "if true; then { echo new; } >a; fi; case x in x) echo new >b;; esac",
        "cd in; echo one >a; cd -; echo two >>a; cd in/..; echo three >b",
        "pushd in; echo one >a; popd; echo two >a",
        "printf 'x\\n\\ty' >a",
        "x=$(cd in; echo one >a) y=`echo two >b`; echo three >c",
    ],
)
def test_indirect_writes_are_those_of_bash(script, tmp_path):
    assert_writes_as_bash(script, tmp_path)


def test_any_nest_of_groups_and_pipes_writes_what_it_does_in_bash(tmp_path):
    rng = random.Random(0)

    def printing(depth):
        if not depth:
            return rng.choice([f"echo {rng.random()}", "true", "echo lost >&2", "cat <<<text"])
        form = rng.choice(["{{ {}; {}; }}", "( {} && {} )", "{{ {}\n{}; }} | cat", "( {} | cat; {} )"])
        return form.format(printing(rng.randrange(depth)), printing(depth - 1))

    for _ in range(100):
        move = rng.choice(["true", "cd in", "(cd in)", "{ cd in; }", "bash -c 'cd in'"])
        assert_writes_as_bash(f"{move}; {printing(3)} {rng.choice(['>', '>>'])} a", tmp_path)


@pytest.mark.parametrize(
    "script",
    [
        "cat b",
        "cat <b",
        "echo new | cat - b",
        "echo new | sort",
        "echo $(cat b) new",
        "echo `cat b`",
        'echo "$(cat b)"',
        "echo $x",
        "printf '%d' 1",
        "printf '\\x41'",
        "{ echo new; cat b; }",
        "bash -c 'cat b'",
        "for x in 1; do echo new; done",
        "cat <<END\n$(cat b)\nEND",
    ],
)
def test_text_that_the_script_does_not_show_is_not_taken_for_whole(script):
    first, newline, rest = script.partition("\n")
    (writer,) = (x for x in processes_of(f"{first} >a{newline}{rest}") if x.command.opened)
    assert not writer.written("a").whole


def test_a_substitution_is_a_part_of_its_word():
    assert processes_of("rm a/$(b).c `d`/e $(f) g")[-1].words == ["rm", "a/$().c", "$()/e", "$()", "g"]


@pytest.mark.parametrize("piece", ["(", "{ ", "$(", "echo a | ", "cd a; ", "((", "cat <<A ", "bash -c "])
def test_no_depth_hides_what_follows(piece):
    assert any("last" in " ".join(x.words) for x in processes_of(piece * 3000 + "; echo last"))
