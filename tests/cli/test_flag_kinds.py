import pytest

from mimo_jax.cli import main
from mimo_jax.errors import UserError

EVAL, ABLATE = "eval --model=m --data=d", "ablate --config=c --workdir=w"


def parsed(line):
    name, *words = line.split()
    return main._parse(name, main._COMMANDS[name], words).flags


@pytest.mark.parametrize(
    ("line", "flag", "value"),
    [
        (f"{EVAL} --draft", "draft", True),
        (f"{EVAL} --nodraft", "draft", False),
        (f"{EVAL} --draft=1", "draft", True),
        (f"{EVAL} --draft=4", "draft", 4),
        (f"{EVAL} --draft=auto", "draft", "auto"),
        (f"{EVAL} --columns=prompt=q,answer=a", "columns", {"prompt": "q", "answer": "a"}),
        (f'{EVAL} --chat_template_kwargs={{"a":false}}', "chat_template_kwargs", {"a": False}),
        (f"{ABLATE} --seeds=0,12", "seeds", [0, 12]),
    ],
)
def test_a_flag_gives_the_librarys_value(line, flag, value):
    assert repr(parsed(line)[flag]) == repr(value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{EVAL} --draft=often", "--draft=often"),
        (f"{EVAL} --columns=prompt", "--columns=prompt: write it as a=b"),
        (f"{EVAL} --columns={{", "as a JSON object"),
        (f"{ABLATE} --seeds=", "--seeds=: give whole numbers"),
        (f"{ABLATE} --seeds=1,-2", "give whole numbers"),
    ],
)
def test_text_that_a_flag_cannot_read_is_refused(line, message):
    with pytest.raises(UserError, match=message):
        parsed(line)
