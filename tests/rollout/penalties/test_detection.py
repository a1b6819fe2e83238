"""Rules on scripted rollouts, up to the examples that the trainer gets."""

import contextlib
import dataclasses
import functools

import numpy as np
import openai
import pytest
import tokenizers
from support.agents import at_once, roll_out, source
from support.chats import chat_tokenizer, tool

from mimo_jax import plugins
from mimo_jax.agents.call_formats import CALL_FORMATS, Attempt
from mimo_jax.agents.config import AgentConfig
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.registry import EnvConfig
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.config import JudgeConfig
from mimo_jax.losses.policy import policy_examples
from mimo_jax.report.rollouts import read_rollouts, write_rollouts
from mimo_jax.rl.advantages import group_centered
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.penalties import rules, strategies
from mimo_jax.rollout.penalties.config import PenaltyConfig as Penalty
from mimo_jax.rollout.penalties.config import RebalanceConfig
from mimo_jax.rollout.sources import Source
from mimo_jax.rollout.statistics import rollout_metrics

OWN = '''
import contextlib, threading
import mimo_jax

added, seen, release = [], [], threading.Event()
agent = ruling = None

def function(base_url, api_key):
    return agent(base_url, api_key)

def rude(text):
    return "rude" in text

def spy(**given):
    seen.append(given)

def broken(text):
    return 1 / 0

def greedy(text, weather):
    pass

class Model(mimo_jax.Judge):
    def check(self, task, candidate, criteria):
        return ruling(task, candidate.text, criteria[0].text)

    def compare(self, task, candidates, criteria):
        raise NotImplementedError

class Counter(mimo_jax.Environment):
    @contextlib.contextmanager
    def start(self, task):
        def add(n: int) -> int:
            """Adds."""
            if n == 13:
                raise mimo_jax.InfrastructureError("the counter is down")
            added.append(n)
            return n

        yield mimo_jax.Episode(lambda answer: answer != "Wrong", [mimo_jax.tool(add)])
'''
ROW = {"prompt": "Count", "answer": "yes"}
TOOL_RULES = {"unknown_tool": Penalty(), "malformed_call": Penalty()}


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    module = plugins.load_module(tmp_path / "own.py")
    module.spec = lambda name: f"{tmp_path}/own.py:{name}"
    yield module
    module.release.set()


def call(name="add", form="xml", **arguments):
    return CALL_FORMATS["xml" if form == "native" else form].spell(ToolCall(name, arguments))


def saying(*members):
    """Each member's replies, in order."""
    replies = [iter(own) for own in members]
    return lambda text, member: next(replies[member])


def play(own, penalties, *members, harness="silent+native+subagents", **agent):
    judge = JudgeConfig(own.spec("Model"))
    agent = AgentConfig((harness,), **agent)
    config = SourceConfig(env=EnvConfig(own.spec("Counter")), agent=agent, judge=judge, penalties=penalties)
    return roll_out(Source("main", config), saying(*members), [ROW], len(members))[0][0]


def single_turns(penalties, *replies, reward="exact", **options):
    played = source(penalties=penalties, reward=reward)
    return roll_out(played, lambda _, member: replies[member], [ROW], len(replies), **options)[0][0]


def hits(sample):
    return [[" ".join(turn.hits) for turn in sequence.turns] for sequence in sample.sequences]


def accepted(sample, penalties):
    pairs = zip(sample.sequences, group_centered(sample.rewards), strict=True)
    sequences = tuple(dataclasses.replace(sequence, advantage=a) for sequence, a in pairs)
    return strategies.shape_group(dataclasses.replace(sample, sequences=sequences), penalties)


def trained(sample):
    """For each example: its member, and each turn that takes loss with its advantage."""
    found = []
    for example in policy_examples(sample, 0, np.ones(1), 0):
        values = example.values
        turns = chat_tokenizer().spell(values["targets"]).split("<|end|>")[:-1]
        pieces = np.split(values["advantages"], np.flatnonzero(values["targets"] == 1)[:-1] + 1)
        pairs = [(turn, *set(piece.tolist())) for turn, piece in zip(turns, pieces, strict=True)]
        found.append((values["sequence_ids"][0], pairs))
    return found


@pytest.mark.parametrize("form", CALL_FORMATS)
def test_the_tool_rules_in_every_call_format(own, form):
    good = call(form=form, n=1)
    replies = [
        good,
        call("sub", form, n=1),
        call(form=form),
        call(form=form, n="x"),
        call(form=form, n=1, m=1),
    ]
    replies += [good[:-14] if form != "fenced" else "```call\nadd(\n```", f"{good}\n{good[:13]}", "Done"]
    sample = play(own, TOOL_RULES, replies, [good, "Done"], harness=f"silent+{form}")
    assert hits(sample) == [["", "unknown_tool", *["malformed_call"] * 5, ""], ["", ""]]
    metrics = rollout_metrics([sample])
    assert metrics["penalty/unknown_tool/hit_rate"] == metrics["penalty/malformed_call/hit_rate"] == 0.5


def test_a_subagent_is_judged_by_its_own_tools(own):
    delegate = call("delegate", task="Go")
    sample = play(own, TOOL_RULES, [delegate, delegate, "Told", "Done"])
    assert [turn.context for turn in sample.sequences[0].turns] == [0, 0, 1, 1]
    assert hits(sample) == [["", "", "unknown_tool", ""]]


def through_the_endpoint(own, penalties, replies, tools):
    codes = []

    def agent(base_url, api_key):
        messages = [{"role": "user", "content": "Go"}]
        with openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as api:
            for number in range(len(replies)):
                try:
                    reply = api.chat.completions.create(model="any", messages=messages, tools=tools)
                except openai.BadRequestError as error:
                    codes.append(error.code)
                    if number == len(replies) - 1:
                        raise
                    continue
                message = reply.choices[0].message
                messages.append(message.model_dump(exclude_none=True))
                results = [{"role": "tool", "tool_call_id": c.id} for c in message.tool_calls or ()]
                messages += [each | {"content": "On"} for each in results or [{"role": "user"}]]
        return 1.0

    own.agent = agent
    (sample,), engine = roll_out(
        source(penalties=penalties, function=own.spec("function")), saying(replies), [ROW]
    )
    return sample, codes, len(engine.sampled)


def test_the_tool_rules_read_the_schemas_of_the_users_agent(own):
    odd = {"properties": {"a": True}, "required": True, "additionalProperties": {}}
    tools = [tool("add", n="integer"), {"type": "function", "function": {"name": "any", "parameters": odd}}]
    replies = [call(n=1), call("sub"), call(n="x"), "<tool_call>{", call("any", a=1, b=2), "Done"]
    sample, _, _ = through_the_endpoint(own, TOOL_RULES, replies, tools)
    assert hits(sample) == [["", "unknown_tool", "malformed_call", "malformed_call", "", ""]]
    assert hits(through_the_endpoint(own, TOOL_RULES, replies, openai.omit)[0]) == [[""] * 6]


def test_an_early_stop_refuses_the_users_agent_from_then_on(own):
    penalties, replies = {"unknown_tool": Penalty(action="early_stop")}, [call(n=1), call("sub"), "a", "b"]
    sample, codes, sampled = through_the_endpoint(own, penalties, replies, [tool("add", n="integer")])
    assert (codes, sampled) == (["rollout_halted"] * 3, 2)
    assert hits(sample) == [["unknown_tool:earlier", "unknown_tool"]]
    assert (sample.sequences[0].reward, sample.sequences[0].failure) == (0, None)


def test_the_text_rules_on_single_turns():
    penalties = {
        "garbled": Penalty(),
        "lax": Penalty("garbled", limit=1),
        "repetition": Penalty(),
        **TOOL_RULES,
    }
    prose, spare_row = " ".join(map(str, range(100))), [chat_tokenizer().vocab_size]
    replies = [
        prose,
        "a<|user|>",
        "<|user|><|unk|>",
        spare_row,
        "and on " * 40,
        f"{prose} {prose}",
        "<tool_call>",
    ]
    expected = ["", "garbled", "garbled lax", "garbled", "repetition", "", ""]
    assert hits(single_turns(penalties, *replies)) == [[each] for each in expected]


def test_broken_characters_are_garbled_unless_the_limit_cut_them():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: id for id, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<think>"])
    tokenizer = Tokenizer({"tokenizer.json": backend.to_str().encode()})

    def garbled(text, part=slice(None), whole=True):
        said = rules.Said(0, np.array(backend.encode(text).ids[part]), whole, 0, Attempt(), tokenizer)
        return rules.garbled(rules.Passage(None, [said], []))

    assert not garbled("<think>naïve 数学 🙂\t\x1b[0m\r\n") and garbled("a\x00")
    assert garbled("数学", slice(1, None)) and garbled("数学", slice(-1))
    assert not garbled("数学", slice(-1), whole=False)


def test_a_loop_of_turns_is_repetition_of_the_context(own):
    penalties = {"turn": Penalty("repetition"), "loop": Penalty("repetition", scope="context")}
    sample = play(own, penalties, [*[call(n=1)] * 4, "Done"], [call(n=1), "Done"])
    assert hits(sample) == [["loop"] * 5, ["", ""]]


BRANCHED = [call("delegate", task="Go"), call(n=1), "rude", "Done"]  # The subagent has the middle two.


@pytest.mark.parametrize(
    ("keys", "masked"),
    [
        ({}, "0001 0"),
        ({"level": "context"}, "0011 0"),
        ({"scope": "context"}, "0011 0"),
        ({"level": "sequence"}, "1111 0"),
        ({"scope": "sequence"}, "1111 0"),
        ({"level": "sample"}, "1111 1"),
    ],
)
def test_a_mask_at_each_level(own, keys, masked):
    penalties = {"rude": Penalty(own.spec("rude"), action="mask", **keys)}
    sample = accepted(play(own, penalties, BRANCHED, ["Wrong"]), penalties)
    assert " ".join("".join(str(int(t.masked)) for t in s.turns) for s in sample.sequences) == masked
    lead, other = (0, [(BRANCHED[0], 0.5), ("Done", 0.5)]), (1, [("Wrong", -0.5)])
    expected = {"0001 0": [lead, (0, [(call(n=1), 0.5)]), other], "0011 0": [lead, other], "1111 0": [other]}
    assert trained(sample) == expected.get(masked, [])
    assert sample.sequences[0].advantage == (0 if "1111" in masked else 0.5)
    assert (sample.rejection is not None) == (masked == "1111 1")


@pytest.mark.parametrize(
    ("keys", "advantages"),
    [
        ({}, (0.5, 0.5, -0.5, -0.5)),
        ({"action": "set", "value": -2}, (-2, 0.5, -2, -0.5)),
        ({"action": "scale", "value": 0.5}, (0.25, 0.5, -0.25, -0.5)),
        ({"action": "subtract", "value": 1, "level": "context"}, (-0.5, -0.5, -1.5, -1.5)),
        ({"action": "segment_penalty"}, (0, 1, -1, -0.25)),
    ],
)
def test_shaped_advantages_reach_the_trainer_also_from_a_stored_group(own, tmp_path, keys, advantages):
    penalties, bad = {"unknown_tool": Penalty(**keys)}, call("sub")
    a, b, c, d = advantages
    sample = play(own, penalties, [bad, "Done"], [bad, "Wrong"])
    for _ in range(2):
        batch = [accepted(sample, penalties)]
        (sample,), _ = strategies.rebalance(batch, [1], {"main": penalties}, RebalanceConfig())
        assert trained(sample) == [(0, [(bad, a), ("Done", b)]), (1, [(bad, c), ("Wrong", d)])]
        write_rollouts(tmp_path, 1, [sample])
        (sample,) = read_rollouts(tmp_path, 1)


def test_an_early_stop(own):
    actions = {"trigger": "set", "value": -3, "earlier": "scale", "earlier_value": 0.5}
    penalties = {"stop": Penalty(own.spec("rude"), action="early_stop", **actions)}
    rude = f"rude{call(n=7)}"
    sample = accepted(play(own, penalties, [*BRANCHED[:2], rude], ["Done"]), penalties)
    assert own.added == [1] and sample.rewards.tolist() == [0, 1] and sample.sequences[0].passed
    assert hits(sample) == [["stop:sibling", "stop:earlier", "stop"], [""]]
    assert trained(sample) == [(0, [(call(n=1), -0.25), (rude, -3)]), (1, [("Done", 0.5)])]


def test_an_early_stop_sees_the_context_so_far(own):
    penalties = {"repetition": Penalty(scope="context", action="early_stop")}
    (sequence,) = play(own, penalties, [call(n=1)] * 20).sequences
    assert ([turn.masked for turn in sequence.turns], sequence.reward) == ([True, True, False], 0)


def test_an_early_stop_zeroes_a_single_turn_but_no_evaluation(own):
    penalties = {"stop": Penalty("garbled", action="early_stop")}
    assert single_turns(penalties, "yes<|user|>", "yes").rewards.tolist() == [0, 1]
    assert single_turns(penalties, "yes<|user|>", "yes", purpose="evaluation").rewards.tolist() == [1, 1]
    negative = single_turns(penalties, "no<|user|>", "no", reward=lambda completions, **_: [-1, -1])
    assert negative.rewards.tolist() == [-1, -1]


def test_an_infrastructure_failure_can_take_its_group_with_it(own):
    penalties = {"infrastructure": Penalty(action="mask", level="sample")}
    sample = accepted(play(own, penalties, [call(n=13)], ["Done"], ["Wrong"]), penalties)
    assert sample.rejection == strategies.ALL_MASKED
    assert accepted(play(own, penalties, ["Done"], ["Wrong"]), penalties).rejection is None


def test_a_failure_before_the_first_turn_is_a_hit(own):
    outcomes = iter([{"failure": "down"}])

    def agent(base_url, api_key):
        with contextlib.suppress(StopIteration):
            return next(outcomes)
        with openai.OpenAI(base_url=base_url, api_key=api_key) as api:
            api.chat.completions.create(model="any", messages=[{"role": "user", "content": "Go"}])

    own.agent = agent
    agents = source(penalties={"infrastructure": Penalty(), **TOOL_RULES}, function=own.spec("function"))
    (sample,), _ = roll_out(agents, lambda *_: "yes", [ROW], n=2)
    assert sample.scores["penalty/infrastructure/hit_rate"] == 0.5


def test_what_the_users_rule_is_given(own):
    play(own, {"spy": Penalty(own.spec("spy"))}, [f"<think>Hm</think>{call(n=1)}", "Done"])
    first, last = own.seen
    assert first["text"] == f"<think>Hm</think>{call(n=1)}" == chat_tokenizer().spell(first["tokens"])
    assert (first["calls"], last["calls"]) == ([ToolCall("add", {"n": 1})], [])
    assert (first["row"], first["reward"]) == (ROW, 1)
    assert [m["role"] for m in last["messages"][-4:]] == ["user", "assistant", "tool", "assistant"]
    assert first["messages"] == last["messages"][:-2]


@pytest.mark.parametrize("action", ["mask", "early_stop"])
def test_a_judge_rules_on_a_criterion(own, action):
    asked = []
    own.ruling = lambda *case: asked.append(case) or ["rude" not in case[1]]
    sample = play(own, {"judge": Penalty(criterion="Polite", action=action)}, [call(n=5), "rude"])
    assert asked[-1] == ("Count", "[tool]\n5\n\n[the model]\nrude", "Polite")
    assert hits(sample) == [["judge:earlier" * (action == "early_stop"), "judge"]]
    assert (sample.scores["penalty/judge/hit_rate"], sample.scores["penalty/judge/unjudged"]) == (1, 0)


@pytest.mark.parametrize("action", ["monitor", "mask", "early_stop"])
@pytest.mark.parametrize("fault", ["down", "empty", "nonsense"])
def test_a_judge_that_fails_is_counted_and_its_rollout_left_out_unless_it_only_monitors(own, action, fault):
    asked = []

    def ruling(*case):
        if "Fine" in case[1]:
            return [True]
        asked.append(case)
        if fault == "down":
            raise InfrastructureError("down")
        return ["no"] * (fault == "nonsense")

    own.ruling, penalties = ruling, {"judge": Penalty(criterion="Polite", action=action)}
    sample = play(own, penalties, [call(n=1), call(n=1), "Done"], ["Fine"], stall_seconds=3)
    expected = (1, None) if action == "monitor" else (None, "the penalty judge got no ruling")
    assert [(s.reward, s.failure) for s in sample.sequences] == [expected, (1, None)]
    assert (hits(sample), len(asked)) == ([[""] * 3, [""]], 1)
    assert (sample.scores["penalty/judge/hit_rate"], sample.scores["penalty/judge/unjudged"]) == (0, 0.5)


@pytest.mark.parametrize("hangs", [False, True])
def test_text_that_breaks_or_hangs_the_judge_is_a_hit(own, hangs):
    own.ruling = lambda *case: ["Fine" in case[1] or (own.release.wait() if hangs else 1 / 0)]

    def playing(action):
        penalties = {"judge": Penalty(criterion="Polite", action=action)}
        return functools.partial(play, own, penalties, ["Done"], ["Fine"], stall_seconds=3)

    for action, played in at_once({action: playing(action) for action in ("mask", "early_stop")}).items():
        assert hits(played.result()) == [["judge"], [""]] and not played.result().sequences[0].failure, action


def test_a_judge_reads_no_reasoning(own):
    asked = []
    own.ruling = lambda *case: asked.append(case[1]) or [True]
    play(own, {"judge": Penalty(criterion="Polite")}, [f"<think>rude</think>{call(n=5)}", "<think>rude"])
    assert len(asked) == 2 and "add" in asked[0] and "rude" not in "".join(asked)


@pytest.mark.parametrize("action", ["mask", "early_stop"])
def test_a_rule_that_raises_is_the_users_mistake(own, action):
    penalties = {"mine": Penalty(own.spec("broken"), action=action)}
    with pytest.raises(UserError, match=r"penalties\.mine\.rule.*ZeroDivisionError.*own\.py:\d+.*row 1"):
        through_the_endpoint(own, penalties, ["a"], openai.omit)


def test_mistakes_are_met_before_any_rollout(own):
    mistakes = {
        "did you mean 'garbled'": {"garbeld": Penalty()},
        "use letters": {"a:b": Penalty("garbled")},
        "criterion is missing": {"judge": Penalty()},
        "needs a judge with a model": {"judge": Penalty(criterion="Polite")},
        "criterion means nothing": {"garbled": Penalty(criterion="Polite")},
        "give one below 1": {"repetition": Penalty(limit=3)},
        "has stopped already": {"infrastructure": Penalty(action="early_stop")},
        "'weather'; it can have text": {"mine": Penalty(own.spec("greedy"))},
        "must be a plain function": {"mine": Penalty(own.spec("seen"))},
    }
    for message, penalties in mistakes.items():
        with pytest.raises(UserError, match=message):
            source(penalties=penalties)
    assert own.spec("rude") in source(penalties={"mine": Penalty(own.spec("rude")), "off": None}).specs
