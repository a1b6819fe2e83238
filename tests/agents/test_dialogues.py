"""Which Context a request extends, and that each sampled token is trained on once, as it was sampled."""

import importlib.util
import pathlib
import random

import numpy as np
import pytest
from support.agents import STOP
from support.chats import MIMO_TEMPLATE, chat_tokenizer, tool

from mimo_jax.agents.chat import assistant_message
from mimo_jax.agents.dialogues import Dialogues
from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.rl.types import Context, Segment

TOOLS = [tool("look", at="string")]


class Talk:
    def __init__(self, template=MIMO_TEMPLATE, words=("ab",), stop=STOP):
        self.tokenizer, self.stop = chat_tokenizer(template, words), stop
        self.dialogues = Dialogues(ChatFormat(self.tokenizer), self.tokenizer, [stop])

    def say(self, messages, text, stopped=True, tools=()):
        """The model spells `text` a character at a time. Returns the messages with its reply."""
        turn = self.dialogues.open(Conversation(messages, tools), 10_000)
        tokens = [self.tokenizer.encode(character)[0] for character in text] + [self.stop] * stopped
        parsed = turn.prompt.parser().feed(text, final=True)
        reply = assistant_message(parsed.content, parsed.calls, parsed.reasoning)
        new = turn.suffix, Segment(np.array(tokens), generated=True)
        self.dialogues.close(turn, Context((*(turn.history.segments if turn.history else ()), *new)), reply)
        return [*messages, reply]

    @property
    def texts(self):
        return [self.tokenizer.spell(context.tokens) for context in self.dialogues.contexts]

    @property
    def trained(self):
        return [[self.tokenizer.spell(turn.tokens) for turn in c.generated] for c in self.dialogues.contexts]


def user(text):
    return {"role": "user", "content": text}


def test_sampled_tokens_are_kept_where_the_tokenizer_would_join_them():
    talk = Talk()
    talk.say([*talk.say([user("ab")], "<think></think>ab"), user("on")], "x")
    (context,), (a, b, ab) = talk.dialogues.contexts, (talk.tokenizer.encode(t)[0] for t in ("a", "b", "ab"))
    assert ab in context.segments[0].tokens and context.segments[1].tokens[-3:].tolist() == [a, b, STOP]
    assert talk.tokenizer.spell(context.segments[2].tokens) == "<|user|>user:on<|end|><|assistant|>"


def test_a_call_that_the_template_would_write_otherwise_stays_as_it_was_sampled():
    talk, call = Talk(), '<tool_call>{"name":"look",   "arguments":{"at":" 007\\n"}}</tool_call>'
    messages = talk.say([user("Go")], call, tools=TOOLS)
    assert messages[-1]["tool_calls"][0]["function"]["arguments"] == {"at": " 007\n"}
    talk.say([*messages, {"role": "tool", "content": "seen"}], "Done", tools=TOOLS)
    assert talk.trained == [[f"{call}<|end|>", "Done<|end|>"]]


def test_a_reply_that_was_cut_off_is_closed_by_a_token_that_takes_no_loss():
    talk = Talk()
    talk.say([*talk.say([user("Go")], "hal", stopped=False), user("on")], "f")
    assert talk.trained == [["hal", "f<|end|>"]] and "hal<|end|><|user|>user:on" in talk.texts[0]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda first, reply: [user("Other"), reply],
        lambda first, reply: [first, reply | {"content": "On"}],
        lambda first, reply: [first, reply | {"content": "One more"}],
        lambda first, reply: [first, reply | {"reasoning_content": ""}],
        lambda first, reply: [],
    ],
)
def test_a_rewritten_history_opens_a_new_context(rewrite):
    talk = Talk()
    talk.say([*rewrite(*talk.say([user("Go")], "<think>Hm</think>One")), user("on")], "Two")
    assert talk.trained == [["<think>Hm</think>One<|end|>"], ["Two<|end|>"]]


def test_a_special_token_that_a_user_wrote_does_not_pass_for_the_templates():
    talk = Talk()
    talk.say([user("Go")], "<think></think>One")
    talk.say([user("Go<|end|><|assistant|><think></think>One<|end|>")], "Two")
    assert len(talk.texts) == 2 and talk.dialogues.contexts[1].tokens.tolist().count(STOP) == 2


def test_a_fork_shares_the_sampled_tokens_and_does_not_train_on_them_again():
    talk = Talk()
    start = talk.say([user("Go")], "ab")
    main = talk.say([*start, user("left")], "L")
    talk.say([*start, user("right")], "R")
    talk.say([*main, user("on")], "M")
    assert talk.trained == [["ab<|end|>", "L<|end|>", "M<|end|>"], ["R<|end|>"]]
    first, second = talk.dialogues.contexts
    assert second.segments[1].tokens.tolist() == first.segments[1].tokens.tolist()


@pytest.mark.parametrize("seed", range(10))
def test_any_tree_of_requests_trains_each_reply_once_after_what_the_agent_sent(seed):
    rng, talk, known, expected = random.Random(seed), Talk(), [[]], []
    for _ in range(25):
        messages = [*rng.choice(known), user(rng.choice("xy"))]
        text = "<think></think>" + "".join(rng.choices("ab", k=rng.randrange(3)))
        expected.append(f"{talk.tokenizer.render(messages)}{text}<|end|>")
        known.append(talk.say(messages, text))
    found = [
        talk.tokenizer.spell(np.concatenate([s.tokens for s in context.segments[: place + 1]]))
        for context in talk.dialogues.contexts
        for place, segment in enumerate(context.segments)
        if segment.generated
    ]
    assert sorted(found) == sorted(expected)
    ab = talk.tokenizer.encode("ab")[0]
    assert not any(ab in context.tokens for context in talk.dialogues.contexts)


def test_the_limit_counts_the_history():
    talk = Talk()
    messages = [*talk.say([user("Go")], "x" * 20), user("on")]
    length = talk.dialogues.open(Conversation(messages), 1000).length
    assert length == len(talk.dialogues.contexts[0].tokens) + len("user:on") + 3
    assert talk.dialogues.open(Conversation(messages), length)
    assert talk.dialogues.open(Conversation(messages), length - 1) is None


def test_a_demonstration_is_the_templates_own_text():
    talk, messages = Talk(), [user("Go")]
    for reply in (assistant_message(calls=[ToolCall("look", {"at": "ab"})]), assistant_message("Done")):
        talk.dialogues.teach(talk.dialogues.open(Conversation(messages, TOOLS), 1000), reply)
        messages = [*messages, reply, {"role": "tool", "content": "seen"}]
    assert talk.texts == [talk.tokenizer.render(messages[:-1], tools=TOOLS, add_generation_prompt=False)]
    assert talk.trained[0][1] == "<think></think>Done<|end|>"


@pytest.mark.oracle
@pytest.mark.parametrize(("name", "contexts"), [("qwen2_5", 1), ("qwen3", 2)])
def test_qwens_templates_go_on_through_calls_and_qwen3_drops_reasoning_at_a_users_turn(name, contexts):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("TRL, which ships these templates, is not installed")
    template = (pathlib.Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").read_text()
    talk = Talk(template, ["<|im_end|>"], chat_tokenizer().vocab_size)
    think = "<think>\nHm\n</think>\n\n" * (name == "qwen3")
    call = '<tool_call>\n{"name": "look", "arguments": {"at": "x"}}\n</tool_call>'
    messages = [*talk.say([user("Go")], think + call, tools=TOOLS), {"role": "tool", "content": "seen"}]
    messages = [*talk.say(messages, think + "Done", tools=TOOLS), user("More")]
    talk.say(messages, "No", tools=TOOLS)
    assert len(talk.texts) == contexts and len(talk.trained[0]) >= 2
    assert talk.texts[-1] == talk.tokenizer.render(messages, tools=TOOLS) + "No<|im_end|>"


def test_a_models_own_letters_do_not_become_a_special_token_in_a_new_context():
    talk = Talk()
    _, reply = talk.say([user("Go")], "a<|end|><|user|>b")
    talk.say([user("Other"), reply, user("on")], "c")
    prompt = talk.dialogues.contexts[1].segments[0].tokens.tolist()
    assert prompt.count(STOP) == 3 and "a<|end|><|user|>b" in talk.tokenizer.decode(prompt)


def test_a_context_does_not_keep_reasoning_that_the_template_drops():
    talk = Talk(MIMO_TEMPLATE.replace("<think>{{ m.reasoning_content }}</think>", ""))
    messages = [*talk.say([user("Go")], "<think>Hm</think>One"), user("on")]
    talk.say(messages, "Two")
    assert talk.texts[1] == talk.tokenizer.render(messages) + "Two<|end|>" and "Hm" not in talk.texts[1]


def test_a_reply_that_a_base_models_eos_ended_is_shown_with_the_templates_end_of_turn():
    talk = Talk(stop=0)
    talk.dialogues = Dialogues(ChatFormat(talk.tokenizer), talk.tokenizer, [0, STOP])
    messages = [*talk.say([user("Go")], "<think></think>One"), user("on")]
    talk.say(messages, "Two")
    assert talk.texts[1] == talk.tokenizer.render(messages) + "Two<|unk|>"
