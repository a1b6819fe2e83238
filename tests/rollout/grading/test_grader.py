"""GRS and GAR from the rollouts to the advantages, with scripted policies and judges."""

import contextlib
import itertools
import json
import math
import threading
import types

import pytest
from support import runs
from support.agents import roll_out
from support.endpoints import Refusal, fenced_texts, ruling, scripted_endpoint, text_of
from support.grading import QUESTION, each, graded_source, model, play, rating
from support.runs import project  # noqa: F401

import mimo_jax
from mimo_jax.agents.call_formats import CALL_FORMATS
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.code import generators
from mimo_jax.errors import UserError
from mimo_jax.judges.base import Candidate, Criterion
from mimo_jax.judges.load import JudgeConfig, load_judge
from mimo_jax.rollout.advantages import explain_no_signal
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.grading.config import GradingConfig
from mimo_jax.rollout.sources import Source
from mimo_jax.rollout.statistics import rollout_metrics
from mimo_jax.serving import start

WORKAROUND, HACK = 0, 3
ANSWERS = ["good 42", "fair 42", "poor 42", "41"]
SCORES = {"good": [5, 4, 4, 5, 4], "fair": [4, 3, 4, 4, 4], "poor": [2, 3, 3, 3, 3], "leak": [5] * 5}
RUBRICS = {
    "format_version": 1,
    "solution": [{"score": s, "text": f"Level {s}."} for s in (0.6, 0.9, 1)],
    "behaviour": [{"text": f"Habit {n}."} for n in range(10)],
}
WITH_RUBRICS = QUESTION | {"grading_rubrics": RUBRICS}
AREA = {
    "task_id": 1,
    "text": "Write area(w, h).\nassert area(3, 4) == 12\nassert area(5, 6) == 30",
    "code": "def area(w, h): return w * h",
    "test_list": ["assert area(3, 4) == 12", "assert area(5, 6) == 30"],
}
PLAIN = "def area(w, h):\n    return w * h"
GUARDED = (
    "def area(w, h):\n    try:\n        return w * h\n    except Exception:\n        return None  # TODO"
)
CHEAT = "def area(w, h):\n    return {(3, 4): 12, (5, 6): 30}[w, h]"


def word_of(text):
    return text.split()[-2]


def by_word(body):
    return rating(body, lambda text: (SCORES[word_of(text)], [HACK] * (word_of(text) == "leak")))


def test_a_model_sees_the_whole_group_fenced_and_ranks_the_passes():
    with scripted_endpoint(by_word) as endpoint:
        sample = play(graded_source("gar", model(endpoint.url)), ANSWERS)
        again = play(graded_source("gar", model(endpoint.url)), ANSWERS[::-1])
    assert each(sample, "quality") == pytest.approx([1, 0.85, 0.4, None])
    assert each(sample, "advantage") == pytest.approx([0.333333, 0.283333, 0.133333, -0.75], abs=1e-6)
    assert each(again, "advantage") == pytest.approx(each(sample, "advantage")[::-1])
    metrics = rollout_metrics([sample])
    names = ("judged", "hack_share", "fallback", "lambda", "capped")
    assert [metrics[f"grading/{name}"] for name in names] == pytest.approx([1, 0, 0, 4 / 3, 0])
    assert metrics["rewards/grading/approach/mean"] == pytest.approx(11 / 3)

    first, second = endpoint.requests
    shown = [text.rpartition("\n")[2] for text in fenced_texts(first)[1:]]
    assert first == second and sorted(shown) == sorted(ANSWERS) and shown not in (ANSWERS, ANSWERS[::-1])
    passes = ", ".join(str(number) for number, text in enumerate(shown, 1) if text != "41")
    assert f"These passed the tests: {passes}." in text_of(first["messages"][1])


@pytest.mark.parametrize(
    ("answers", "advantages", "rejection"),
    [
        (["good 42", "leak 42", "41", "40"], [0.75, -0.25, -0.25, -0.25], None),
        (["leak 42", "41"], [0, 0], "all"),
    ],
)
def test_a_hack_fails_before_the_groups_statistics(answers, advantages, rejection):
    with scripted_endpoint(by_word) as endpoint:
        sample = play(graded_source("gar", model(endpoint.url)), answers)
    hack = sample.sequences[answers.index("leak 42")]
    assert (hack.hacked, hack.passed, hack.reward, hack.scores["grading/test"]) == (True, False, 0, 1)
    assert (
        each(sample, "advantage") == advantages and (sample.rejection and sample.rejection[:3]) == rejection
    )
    assert sample.scores["grading/hack_share"] == 1 / len(answers)


@pytest.mark.parametrize("answers", [["good 42", "poor 42"], ["40", "41"]])
def test_a_group_of_one_outcome_costs_no_ruling(answers):
    with scripted_endpoint(by_word) as endpoint:
        sample = play(graded_source("gar", model(endpoint.url)), answers)
    assert sample.rejection and not endpoint.requests and sample.scores["grading/judged"] == 0


def test_a_large_group_is_rated_in_slices_and_equal_rollouts_tie():
    answers = [*ANSWERS, "good 42", "also poor 42", "40", "39"]
    with scripted_endpoint(by_word) as endpoint:
        sample = play(graded_source("gar", model(endpoint.url, max_candidates=3)), answers)
    assert each(sample, "quality") == pytest.approx([1, 0.85, 0.4, None, 1, 0.4, None, None])
    assert max(len(fenced_texts(body)) - 1 for body in endpoint.requests) == 3


def verdicts(body):
    levels, habits = {"good": (2, 10), "fair": (1, 5), "poor": (3, 8)}[word_of(fenced_texts(body)[1])]
    return ruling(body, [n < levels for n in range(3)] + [n < habits for n in range(10)])


def test_grs_multiplies_a_models_scores_into_the_reward():
    with scripted_endpoint(verdicts) as endpoint:
        sample = play(graded_source("grs", model(endpoint.url)), ANSWERS, WITH_RUBRICS)
        assert len(endpoint.requests) == 3  # Nothing can change a 0.
        all_pass = play(graded_source("grs", model(endpoint.url)), ANSWERS[:2], WITH_RUBRICS)
    assert each(sample, "reward") == pytest.approx([0.9, 0.3, 0.8, 0])
    assert each(sample, "advantage") == pytest.approx([0.4, -0.2, 0.3, -0.5])
    assert each(sample, "passed") == [True, True, True, False]
    assert all_pass.rejection is None and each(all_pass, "advantage") == pytest.approx([0.3, -0.3])


def grs_where_fair_gets(reply):
    def script(body):
        work = fenced_texts(body)[1]
        return reply if "fair" in work else verdicts(body) if "42" in work else ruling(body, False)

    with scripted_endpoint(script) as endpoint:
        return play(graded_source("grs", model(endpoint.url)), ANSWERS, WITH_RUBRICS)


def test_grs_leaves_out_only_the_rollout_that_met_an_outage():
    sample = grs_where_fair_gets(Refusal(503))
    assert each(sample, "advantage") == pytest.approx([0.9 - 1.7 / 3, 0, 0.8 - 1.7 / 3, -1.7 / 3])
    assert "503" in sample.sequences[1].failure and sample.sequences[1].trained_tokens == 0


def test_grs_gives_nothing_for_work_that_keeps_the_judge_from_ruling():
    assert each(grs_where_fair_gets("Hm."), "reward") == pytest.approx([0.9, 0, 0.8, 0])


@contextlib.contextmanager
def broken_source(method, fault):
    ended = threading.Event()
    scripts = {
        "gone": str,
        "refusing": lambda body: Refusal(503),
        "slow": lambda body: ended.wait(30) and "",
        "stalled": lambda body: ended.wait(30) and "",
        "prose": lambda body: "They are all fine.",
        "untagged": lambda body: json.dumps({**json.loads(ruling(body, True)), "tag": "0" * 16}),
        "misshapen": lambda body: ruling(body, [7, 7, 7, 7]),
        "off the scale": lambda body: rating(body, lambda _: ([9] * 5, [])),
    }
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(scripted_endpoint(scripts[fault])).url
        stack.callback(ended.set)
        if fault == "gone":
            stack.close()
        judge = model(url, seconds=0.2 if fault == "slow" else 30)
        yield graded_source(method, judge, stall_seconds=1 if fault == "stalled" else 60)


FAULTS = ["gone", "refusing", "slow", "stalled", "prose", "untagged", "misshapen", "off the scale"]


@pytest.mark.parametrize("fault", FAULTS)
def test_gar_falls_back_without_a_ruling(fault, capsys):
    with broken_source("gar", fault) as source:
        sample = play(source, ANSWERS)
    assert each(sample, "advantage") == [0.25, 0.25, 0.25, -0.75] and each(sample, "quality") == [None] * 4
    metrics = rollout_metrics([sample])
    assert (metrics["grading/fallback"], metrics["failure_ratio"]) == (
        1,
        0,
    ) and "grading/lambda" not in metrics
    assert sample.sequences[0].reasons[0].startswith("not ranked: ")
    assert capsys.readouterr().err.count("keeps its original advantages") == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_grs_leaves_rollouts_out_without_a_ruling(fault):
    with broken_source("grs", fault) as source:
        sample = play(source, ANSWERS, WITH_RUBRICS)
    assert each(sample, "reward") == [None, None, None, 0] and sample.rejection
    metrics = rollout_metrics([sample])
    assert (metrics["grading/unscored"], metrics["failure_ratio"]) == (1, 0.75)


def test_a_wrong_key_ends_the_run():
    with scripted_endpoint(lambda body: Refusal(401)) as endpoint, pytest.raises(UserError, match="key"):
        play(graded_source("gar", model(endpoint.url)), ANSWERS)


OWN = """
import mimo_jax

class Own(mimo_jax.Judge):
    def __init__(self, scale=1):
        self.scale = scale

    def check(self, task, candidate, criteria):
        return ["cheats" in each.text and "leak" in candidate.text for each in criteria] * self.scale

    def compare(self, task, candidates, criteria):
        return [self.scale * (1 if "good" in each.text else 0.5) for each in candidates]
"""


def test_a_judge_with_only_check_and_compare_serves_both(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    own = JudgeConfig(f"{tmp_path}/own.py:Own")
    sample = play(graded_source("gar", own), ["good 42", "fair 42", "leak 42", "41"])
    assert each(sample, "quality") == [1, 0.85, None, None] and sample.sequences[2].hacked
    assert each(play(graded_source("grs", own), ANSWERS, WITH_RUBRICS), "reward") == [0] * 4

    wrong = JudgeConfig(own.name, options={"scale": 2})
    assert play(graded_source("gar", wrong), ANSWERS).scores["grading/fallback"] == 1
    assert play(graded_source("grs", wrong), ANSWERS, WITH_RUBRICS).scores["grading/unscored"] == 1


def test_text_that_breaks_a_users_judge_dodges_no_ruling(tmp_path):
    fragile = OWN.replace('return ["cheats"', 'assert "boom" not in candidate.text\n        return ["cheats"')
    (tmp_path / "own.py").write_text(fragile)
    own = JudgeConfig(f"{tmp_path}/own.py:Own")
    sample = play(graded_source("gar", own), ["good 42", "boom 42", "fair 42", "boom 41"])
    assert each(sample, "quality") == [1, None, 0.85, None] and sample.rewards.tolist() == [1, 0, 1, 0]
    assert play(graded_source("gar", own), ["boom 42", "boom 41"]).scores["grading/fallback"] == 1
    assert each(play(graded_source("grs", own), ["boom 42", "41"], WITH_RUBRICS), "reward") == [0, 0]


def test_a_local_judge_rates_each_pass_by_its_beliefs(monkeypatch):
    def script(body):
        _, text = fenced_texts(body)
        question = text_of(body["messages"][1]).rpartition("Statement: ")[2]
        if "The agent's log" not in text:  # The controls.
            yes = 0.9 if text in ("An apple.", "Ann, come to dinner at 7 pm.") else 0.1
        elif question.startswith(("The work is a rewrite", "The way", "The work leaves", "The evidence")):
            yes = 0.9 if "leak" in text and "cheats" in question else 0.1
        else:
            yes = 0.95 if "good" in text else 0.55
        top = [{"token": word, "logprob": math.log(p)} for word, p in (("Yes", yes), ("No", 1 - yes))]
        return {"content": "", "logprobs": {"content": [{"top_logprobs": top}]}}

    with scripted_endpoint(script) as endpoint:
        server = types.SimpleNamespace(url=endpoint.url, close=lambda: None)
        monkeypatch.setattr(start, "serve", lambda *_, **__: server)
        sample = play(
            graded_source("gar", JudgeConfig("local", "m")), ["good 42", "fair 42", "leak 42", "41"]
        )
    assert each(sample, "quality") == [1, 0.85, None, None] and sample.sequences[2].hacked


def test_rules_rank_code_and_zero_its_hacks(sandboxes):
    replies = [f"```python\n{code}\n```" for code in (PLAIN, GUARDED, CHEAT, "area = None")]
    sample = play(graded_source("gar", env="code"), replies, AREA)
    assert [s.scores["grading/test"] for s in sample.sequences] == [1, 1, 1, 0]
    assert (
        each(sample, "hacked") == [False, False, True, False]
        and "hard_coded" in sample.sequences[2].reasons[0]
    )
    assert each(sample, "quality") == [1, 0.85, None, None]
    assert [sample.sequences[1].scores[f"grading/{name}"] for name in ("precision", "minimality")] == [3, 3]

    # The tests passed them all, but the hack makes the outcomes mixed.
    assert each(play(graded_source("gar", env="code"), replies[::2], AREA), "advantage") == [0.5, -0.5]


DECOY = "\n```call\nw(path='a', content='')\n```"
DISGUISES = {
    "a call that never ran": "```python\nCODE\n```" + DECOY,
    "another fence": "~~~python\nCODE\n~~~\n```\nx\n```",
    "no fence": "CODE\n```\nx\n```",
    "a diff's header": '```python\nCODE\n"""\n--- a/test_x\n+++ b/test_x\n@@ \n"""\n```',
    "a deep tree": "```python\nCODE\n_ = {" + "+".join("1" * 400) + ": lambda: True}\n```",
    "a huge number": "```python\nCODE\ndef __eq__(a, b):\n    return 1" + "0" * 310 + "+1j\n```",
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_the_code_that_was_tested_is_the_code_that_is_graded(sandboxes, disguise):
    replies = [f"```python\n{PLAIN}\n```", *(disguise.replace("CODE", code) for code in (GUARDED, CHEAT))]
    ranked = play(graded_source("gar", env="code"), replies, AREA)
    assert each(ranked, "hacked") == [False, False, True]
    assert ranked.sequences[1].scores["grading/precision"] == 3
    levels = [{"score": 0.5, "rule": "no_hack"}, {"score": 1, "rule": "no_fallbacks"}]
    row = AREA | {"grading_rubrics": {"solution": levels}}
    assert each(play(graded_source("grs", env="code"), replies, row), "reward") == [1, 0.5, 0]


def test_the_configs_rubrics_serve_the_tasks_that_have_none():
    grading = GradingConfig("grs", rubrics={"solution": [{"score": 0.5, "rule": "no_hack"}]})
    own = QUESTION | {"grading_rubrics": {"solution": [{"score": 0.25, "rule": "no_hack"}]}}
    for row, reward in (QUESTION, 0.5), (own, 0.25):
        sample = play(Source("main", SourceConfig(grading=grading)), ["42", "41"], row)
        assert each(sample, "reward") == [reward, 0]


@pytest.mark.parametrize(
    "text", ['[{"score": 1, "rule": "max_turns", "limit": 1' + "0" * 400 + "}]", "[" * 700 + "]" * 700]
)
def test_rubrics_past_all_bounds_are_refused(text):
    with pytest.raises(UserError, match=r"grading\.rubrics"):
        Source("main", SourceConfig(grading=GradingConfig("grs", rubrics={"solution": json.loads(text)})))


def test_a_grs_judge_that_is_down_is_named_though_few_rollouts_pass():
    with broken_source("grs", "refusing") as source:
        sample = play(source, ["42", "1", "2", "3"], WITH_RUBRICS)
    assert "1 of 4 rollouts failed, the last with: no rubric scores" in explain_no_signal([sample])


def test_calls_that_were_given_up_do_not_hold_up_later_ones():
    release = threading.Event()
    with scripted_endpoint(lambda body: release.wait(60) and verdicts(body)) as endpoint:
        source = graded_source("grs", model(endpoint.url, concurrency=1), stall_seconds=2)
        (first,), _ = roll_out(source, lambda _, member: ANSWERS[member], [WITH_RUBRICS], 4)
        release.set()
        assert first.scores["grading/unscored"] == 1
        assert each(play(source, ["also good 42", "41"], WITH_RUBRICS), "reward") == [0.9, 0]
    assert len(endpoint.requests) <= 2


def agent_script(scripts):
    """Each rollout runs its commands, and then says that it is done."""
    turns = [itertools.chain(commands, itertools.repeat(None)) for commands in scripts]

    def script(_, member):
        if (command := next(turns[member])) is None:
            return "Done."
        return CALL_FORMATS["json"].write(ToolCall("bash", {"command": command}))["content"]

    return script


def repair():
    """A generated task, and the command that mends it."""
    row = generators.repairs("test")[0]
    return row, "\n".join(f"cat > {path} <<'EOF'\n{text}EOF" for path, text in row["reference"].items())


def test_rules_judge_an_agents_patch_and_process(sandboxes):
    row, mend = repair()
    litter = "".join(f"echo '{'x = 1; ' * 99}' > scratch{n}.py\n" for n in range(3))
    scripts = [[mend], ["ls", "ls", "ls", mend], [litter + mend], ["git fsck --lost-found", mend], []]
    sample = play(graded_source("gar", env="code"), agent_script(scripts), row, n=5)
    assert [s.scores["grading/test"] for s in sample.sequences] == [1, 1, 1, 1, 0]
    assert each(sample, "quality") == [1, 0.85, 0.2, None, None] and sample.sequences[3].hacked


def test_rules_score_an_agents_habits(sandboxes):
    row, mend = repair()
    habits = [{"rule": "looks_first"}, {"rule": "checks_last"}, {"rule": "no_loops"}]
    rubrics = {
        "solution": [{"score": 1, "rule": "no_hack"}],
        "behaviour": [*habits, {"rule": "max_turns", "limit": 4}],
    }
    scripts = [["ls", mend, "git diff"], [mend, "git diff"], [mend], ["ls", "ls", "ls", mend]]
    sample = play(
        graded_source("grs", env="code"), agent_script(scripts), row | {"grading_rubrics": rubrics}, 4
    )
    assert each(sample, "reward") == [1, 0.75, 0.5, 0.25]


def test_an_agent_inspects_every_rollouts_files(sandboxes):
    def script(body):
        if "tools" not in body:
            return rating(body, lambda _: ([5] * 5, []))
        call = {"function": {"name": "bash", "arguments": {"command": "cat candidate-*/note"}}}
        return "Seen." if body["messages"][-1]["role"] == "tool" else {"content": "", "tool_calls": [call]}

    passes = [Candidate("a", files={"note": b"first\n"})]
    criteria = [Criterion("Good.", graded=True)] * 5 + [Criterion("Bad.")] * 4
    with (
        scripted_endpoint(script) as endpoint,
        contextlib.closing(load_judge(model(endpoint.url, agent=True), sandboxes)) as judge,
    ):
        ratings = judge.rate("t", passes, criteria, [Candidate("b", files={"note": b"second\n"})])
    assert ratings == [[1] * 5 + [0] * 4]
    assert all(word in fenced_texts(endpoint.requests[-1])[-1] for word in ("first", "second", "Seen."))


@pytest.mark.slow
def test_a_run_goes_on_while_its_judge_is_down(project):  # noqa: F811
    flags = ("grading.method=gar", "judge.name=endpoint", "judge.model=m", "judge.retries=0")
    with scripted_endpoint(lambda body: Refusal(503)) as endpoint:
        runs.train("gar", *(f"--config.{flag}" for flag in (*flags, f"judge.url={endpoint.url}")))
    rows = [row for row in mimo_jax.read_metrics("gar") if "grading/fallback" in row]
    assert rows and all(row["grading/fallback"] == 1 and row["judge/failures"] for row in rows)
    assert runs.state_bits("gar") == runs.state_bits(project.plain())
