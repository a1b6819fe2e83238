import json

import pyarrow
import pytest
from pyarrow import parquet
from support.chats import MIMO_TEMPLATE, chat_tokenizer, tool
from support.models import LLAMA

from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.data.documents import read_transcripts
from mimo_jax.data.rows import Row
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.data.transcripts import transcript_of
from mimo_jax.errors import UserError
from mimo_jax.stages.demonstrations import demonstrations, prefixes

TOOLS = [tool("add", a="integer"), tool("say", text="string")]
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
CHAT = [
    {"role": "user", "content": "Add <|end|>"},
    {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "4"},
    {"role": "assistant", "content": "Four"},
    {"role": "user", "content": "Thanks"},
]
WRITTEN_CALL = "<tool_call><function=add><parameter=a>2</parameter></function></tool_call><|end|>"
TURNS = [f"<think>Hm</think>{WRITTEN_CALL}", "<think></think>Four<|end|>"]


def shown(transcripts, template=MIMO_TEMPLATE, limit=999, drop=False):
    tokenizer = chat_tokenizer(template)
    return demonstrations(
        transcripts, ModelCard(LLAMA, tokenizer, (tokenizer.eos_id,)), limit, drop, "a"
    ), tokenizer


def learnt(transcript, template=MIMO_TEMPLATE):
    ((_, contexts),), tokenizer = shown([transcript], template)
    return [[tokenizer.spell(turn.tokens) for turn in context.generated] for context in contexts]


def of(**values):
    return transcript_of(Row(values, "a.jsonl line 3"))


def test_only_the_models_turns_take_loss_and_the_whole_is_the_templates():
    transcript = of(messages=CHAT, tools=TOOLS)
    assert learnt(transcript) == [TURNS]
    ((_, (context,)),), tokenizer = shown([transcript])
    whole = tokenizer.render(transcript.messages[:4], tools=TOOLS, add_generation_prompt=False)
    assert tokenizer.spell(context.tokens) == whole
    assert (
        context.tokens.tolist().count(tokenizer.eos_id) == whole.count("<|end|>") - 1
    )  # The user's is text.


def test_a_template_that_drops_earlier_reasoning_gives_each_turn_its_own_context():
    forgetful = MIMO_TEMPLATE.replace("m.reasoning_content", "m.reasoning_content if loop.last")
    assert learnt(of(messages=CHAT), forgetful) == [TURNS[:1], TURNS[1:]]


def test_turns_of_weight_0_or_in_the_prompt_are_only_context():
    muted = of(messages=[CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]])
    assert learnt(muted) == learnt(of(prompt=CHAT[:3], completion=CHAT[3:4])) == [TURNS[1:]]
    assert of(**muted.row()) == muted
    assert learnt(of(prompt="1+1=", completion="2")) == [["2<|end|>"]]


def test_sharegpt_and_parquet_read_like_the_plain_form(tmp_path):
    speakers, call = ("human", "function_call", "observation", "gpt"), {"name": "add", "arguments": {"a": 2}}
    turns = [
        {"from": s, "value": v} for s, v in zip(speakers, ("Add", json.dumps(call), "4", "Four"), strict=True)
    ]
    sharegpt = of(conversations=turns, tools=json.dumps([each["function"] for each in TOOLS]))
    assert learnt(sharegpt) == [[f"<think></think>{WRITTEN_CALL}", TURNS[1]]] and sharegpt.tools == tuple(
        TOOLS
    )
    columns = {"messages": pyarrow.array([CHAT]), "tools": pyarrow.array([TOOLS])}
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    (stored,) = read_transcripts(str(tmp_path), "train")
    assert (stored.messages, stored.tools) == (of(messages=CHAT).messages, tuple(TOOLS))


def test_parquet_invents_no_arguments_and_json_keeps_its_nulls(tmp_path):
    calls = [{"name": "add", "arguments": {"a": 2}}, {"name": "say", "arguments": {"text": None}}]
    chats = [[CHAT[0], CHAT[1] | {"tool_calls": [call]}] for call in calls]
    parquet.write_table(pyarrow.table({"messages": chats}), tmp_path / "a.parquet")
    (tmp_path / "b.jsonl.zst").write_bytes(
        pyarrow.compress(json.dumps({"messages": chats[1]}).encode(), "zstd")
    )
    first, _, last = (
        t.messages[1]["tool_calls"][0]["function"] for t in read_transcripts(str(tmp_path), "train")
    )
    assert [first, last] == calls


def test_a_system_column_and_lists_held_as_text_are_read():
    expected = of(prompt=[{"role": "system", "content": "Be"}, *CHAT[:3]], completion=CHAT[3:4])
    assert of(system="Be", prompt=json.dumps(CHAT[:3]), completion=json.dumps(CHAT[3:4])) == expected


@pytest.mark.parametrize(
    ("change", "contexts", "linear"),
    [
        ("", 1, True),
        (" if loop.last", 30, False),
        (" ~ loop.index", 1, False),
    ],
)
def test_a_long_transcript_is_rendered_in_pieces_where_that_gives_the_same(
    change, contexts, linear, monkeypatch
):
    turns = [CHAT[0], *([CHAT[1], CHAT[2] | {"content": str(n)}][side] for n in range(30) for side in (0, 1))]
    template, lengths = MIMO_TEMPLATE.replace("m.reasoning_content", f"m.reasoning_content{change}"), []

    def render(self, prompt, original=Tokenizer.render, **variables):
        lengths.append(len(prompt))
        return original(self, prompt, **variables)

    def segments():
        ((_, found),), _ = shown([of(messages=turns, tools=TOOLS)], template, 9999)
        return [[(s.generated, s.tokens.tolist()) for s in context.segments] for context in found]

    monkeypatch.setattr(Tokenizer, "render", render)
    found = segments()
    assert (sum(length > 4 for length in lengths) == 1) == linear and len(found) == contexts
    monkeypatch.setattr("mimo_jax.stages.demonstrations._FEW_TURNS", 99)
    assert found == segments()


def test_a_template_that_rewrites_the_past_with_each_reply_has_each_turn_learnt_after_its_own_prompt():
    template = MIMO_TEMPLATE.replace("m.reasoning_content", "m.reasoning_content if loop.revindex < 9")
    transcript = of(messages=[CHAT[0], *[CHAT[1], CHAT[2]] * 6], tools=TOOLS)
    kept, tokenizer = shown([transcript], template, 9999)
    prompts = [tokenizer.render(transcript.messages[:at], tools=TOOLS) for at in transcript.learnt]
    assert [tokenizer.spell(prefix.tokens) for prefix in prefixes(kept)] == prompts
    assert [tokenizer.spell(turn.tokens) for c in kept[0].contexts for turn in c.generated] == TURNS[:1] * 6


def test_k_model_turns_give_k_prefixes():
    kept, tokenizer = shown([of(messages=CHAT)])
    first, second = prefixes(kept)
    opening = "<|user|>user:Add <|end|><|end|><|assistant|>"
    assert tokenizer.spell(first.tokens) == opening
    assert tokenizer.spell(second.tokens) == f"{opening}{TURNS[0]}<|user|>tool:4<|end|><|assistant|>"
    assert second.task.origin == "a.jsonl line 3, turn 2"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"messages": CHAT[:1]}, " has no model turn"),
        ({"messages": []}, ": column 'messages' is empty"),
        ({"messages": [CHAT[0], CHAT[3] | {"weight": 0}]}, " has no model turn"),
        ({"messages": [CHAT[0], CHAT[3] | {"weight": 0.5}]}, " has the weight 0.5"),
        ({"messages": CHAT[3:]}, " opens with the model's turn"),
        ({"question": "?"}, " is no transcript"),
        ({"messages": "[{"}, ": column 'messages' is '\\[{', which is not valid JSON"),
        (
            {"messages": [CHAT[0], {"role": "robot", "content": ""}]},
            ": column 'messages', message 2 has the unknown role",
        ),
        (
            {"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{}]}]},
            ": column 'messages', message 2 has the call {}",
        ),
        (
            {"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{"name": "f", "arguments": "{"}]}]},
            ".*arguments of f",
        ),
        ({"messages": CHAT, "tools": [3]}, ": column 'tools' has the tool 3"),
        ({"messages": CHAT, "format_version": 2}, " has format_version 2"),
        ({"messages": CHAT, "format_version": 2.0}, " has format_version 2, but"),
    ],
)
def test_a_bad_row_is_named(values, message):
    with pytest.raises(UserError, match=f"^a.jsonl line 3{message}"):
        of(**values)


def test_a_long_transcript_is_refused_or_left_out_but_never_cut(capsys):
    both = [of(messages=CHAT), of(prompt="1", completion="2")]
    with pytest.raises(UserError, match="line 3 is over the 130 tokens"):
        shown(both, limit=130)
    assert len(shown(both, limit=130, drop=True)[0]) == 1 and "left out 1 of 2" in capsys.readouterr().err
