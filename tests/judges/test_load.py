import pathlib
import subprocess
import sys

import pytest

from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.base import Candidate, Criterion
from mimo_jax.judges.load import JudgeConfig, load_judge

PLUGIN = """
from mimo_jax.judges.rules import RuleJudge

class Mine(RuleJudge):
    def __init__(self, level=0):
        self.level = level

made, wrong = Mine(7), 3
"""


def test_the_default_judge_applies_rules_and_refuses_what_has_none():
    judge = load_judge(JudgeConfig(), None)
    criteria = [Criterion("long", lambda c: len(c.text) / 4), Criterion("has a", lambda c: "a" in c.text)]
    assert [judge.check("", Candidate(text), criteria) for text in ("a", "bb")] == [
        [False, True],
        [True, False],
    ]
    assert judge.compare("", [Candidate("a"), Candidate("bb")], criteria) == [0.625, 0.25]
    with pytest.raises(UserError, match="'is kind' has no rule"):
        judge.check("", Candidate(""), [Criterion("is kind")])
    for score in 1.5, float("nan"):
        with pytest.raises(InfrastructureError, match="not a number from 0 to 1"):
            judge.check("", Candidate(""), [Criterion("odd", lambda _, score=score: score)])


def test_a_plugin_is_a_class_with_options_or_a_judge(tmp_path):
    (file := tmp_path / "mine.py").write_text(PLUGIN)
    assert load_judge(JudgeConfig(f"{file}:Mine", options={"level": 2}), None).level == 2
    assert load_judge(JudgeConfig(f"{file}:made"), None).level == 7
    for config, message in [
        (JudgeConfig(f"{file}:wrong"), r"must be a mimo_jax\.Judge"),
        (JudgeConfig(f"{file}:Mine", options={"levl": 2}), "levl"),
        (JudgeConfig("rule"), "did you mean 'rules'"),
    ]:
        with pytest.raises(UserError, match=message):
            load_judge(config, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "endpoint", "model": "m"}, "^url "),
        ({"name": "endpoint", "url": "http://localhost/v1"}, "^model "),
        ({"name": "local"}, "^model "),
        ({"name": "local", "model": "m", "concurrency": 0}, "^concurrency "),
        ({"name": "local", "model": "m", "options": {"host": "x"}}, r"judge\.options\.host"),
        ({"url": "http://localhost/v1"}, "^url means nothing to the judge 'rules'"),
        ({"cache": -1}, "^cache "),
    ],
)
def test_a_bad_config_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_judge(JudgeConfig(**settings), None)


def test_importing_loads_nothing_heavy():
    modules = "mimo_jax.judges.load, mimo_jax.envs.visual"
    code = f"import sys, {modules}; print({{'jax', 'openai', 'PIL', 'resvg_py'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_manuals_judge_runs(tmp_path):
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "judges.md").read_text()
    (file := tmp_path / "brevity.py").write_text(manual.split("```python\n")[1].split("```")[0])
    judge = load_judge(JudgeConfig(f"{file}:Brevity", options={"characters": "3"}), None)
    assert [judge.check("", Candidate(text), [Criterion("")]) for text in ("abc", "abcd")] == [
        [True],
        [False],
    ]
    assert judge.compare("", [Candidate("abc")], []) == [0.5]
