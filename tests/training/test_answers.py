"""Rows are prompted and learnt as the model's own template writes them."""

import dataclasses
import json
import random

import numpy as np
import pytest
from support.chats import tool
from support.templates import KINDS, MIMO, R1, TAGS, card_of, tokenizer_of

from mimo_jax.checkpoint.huggingface import ModelCard, read_card, write_card
from mimo_jax.data.corpus import open_corpus
from mimo_jax.data.inputs import read_inputs
from mimo_jax.data.prompts import encode_tasks, render_task
from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import task_from_row
from mimo_jax.data.transcripts import transcript_of
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Context, Segment, Sequence, Task
from mimo_jax.rollout.rewards import completion_text
from mimo_jax.stages.demonstrations import Demonstration, Demonstrator, prefixes, transcript_for
from mimo_jax.training.teacher_transcripts import _transcripts

TOOLS = [tool("add", a="integer")]
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
ENDS = {"mimo": "<|im_end|>", "qwen": "<|im_end|>", "llama3": "<|eot_id|>", "deep": "<｜end▁of▁sentence｜>"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "Be brief."}
PLAIN = [user("Add two."), assistant("Four"), user("Thanks"), assistant("The answer is Paris.")]
RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "4"}
CALLING = [user("Add two."), assistant("", tool_calls=[CALL]), RESULT, assistant("Four")]


def task(**row):
    return task_from_row(Row(row, "a.jsonl line 1"))


def prompt_of(task, tokenizer):
    return encode_tasks([task], tokenizer, 9999, "")[0]


def learnt(task, tokenizer):
    """Each turn that takes loss, as the ids of its context and its own."""
    contexts = Demonstrator(card_of(tokenizer)).contexts(
        transcript_for(task), 9999, prompt_of(task, tokenizer)
    )
    before = [prefix.tokens.tolist() for prefix in prefixes([Demonstration("", contexts)])]
    return list(zip(before, (turn.tokens.tolist() for c in contexts for turn in c.generated), strict=True))


def targets(task, tokenizer):
    return [tokenizer.spell(turn) for _, turn in learnt(task, tokenizer)]


def in_transformers(tokenizer, folder):
    tokenizer.save(folder)
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(folder)
    return lambda chat, **options: theirs.apply_chat_template(list(chat), **options)["input_ids"]


@pytest.mark.oracle
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("kind", KINDS)
def test_each_turn_is_learnt_after_transformers_prompt_and_in_its_tokens(kind, variables, tmp_path):
    tokenizer = tokenizer_of(kind)
    apply, spell = in_transformers(tokenizer, tmp_path), tokenizer.spell
    end = next((token for name, token in ENDS.items() if kind.startswith(name)), "</s>")
    chats = [(PLAIN, None)] + [([SYSTEM, *PLAIN], None)] * (kind != "mistral_v3")
    chats += [(CALLING, TOOLS)] * kind.startswith(("mimo", "qwen", "llama3_1", "mistral-"))
    for chat, tools in chats:
        row, options = (
            task(messages=chat, tools=tools, chat_template_kwargs=variables),
            {"tools": tools, **variables},
        )
        assert prompt_of(row, tokenizer).tokens.tolist() == apply(
            chat[:-1], add_generation_prompt=True, **options
        )
        places = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
        for at, (before, turn) in zip(places, learnt(row, tokenizer), strict=True):
            prompt, whole = (
                apply(chat[:at], add_generation_prompt=True, **options),
                apply(chat[: at + 1], **options),
            )
            assert spell(before) == spell(prompt) and spell(turn[-1:]) == end
            if whole[: len(prompt)] == prompt:
                assert before == prompt and before + turn == whole[: len(before + turn)]
                assert not spell(whole[len(before + turn) :]).strip()
            elif kind.startswith("deepseek"):
                assert spell(turn) == f"\n</think>\n\n{chat[at]['content']}{end}"
            else:  # A token spans the prompt's end, or the template has moved the system prompt.
                assert spell(whole).rstrip().endswith(spell(turn)) and chat[at]["content"] in spell(turn)


@pytest.mark.oracle
@pytest.mark.parametrize("start", ["The answer is", "The answer is ", "", "<think>\nI think"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_that_ends_in_the_assistants_message_is_continued_as_in_transformers(kind, start, tmp_path):
    tokenizer, chat = tokenizer_of(kind), [user("Add two."), assistant(start)]
    expected = in_transformers(tokenizer, tmp_path)(chat, continue_final_message=True)
    row = Task(tuple(chat), "Paris.", {}, "row")
    ((before, turn),) = learnt(row, tokenizer)
    assert before == prompt_of(row, tokenizer).tokens.tolist() == expected
    assert tokenizer.spell(turn[:-1]).strip() == "Paris."


def test_every_turn_is_learnt_with_its_reasoning_and_calls():
    chat = [user("Add"), assistant("", reasoning_content="Hm", tool_calls=[CALL])]
    call = "<tool_call><function=add><parameter=a>2</parameter></function></tool_call>"
    call = f"<think>Hm</think>{call}<|im_end|>"
    tokenizer, last = tokenizer_of("mimo"), "<think></think>Four<|im_end|>"
    assert targets(task(messages=chat), tokenizer) == [call]
    assert targets(task(messages=[*chat, RESULT, assistant("Four")], answer="4"), tokenizer) == [call, last]
    assert targets(task(messages=[*chat, RESULT], answer="Four"), tokenizer) == [call, last]
    assert targets(task(prompt=[*chat, RESULT], completion=[assistant("Four")]), tokenizer) == [last]
    muted = [chat[0], chat[1] | {"weight": 0}, RESULT, assistant("Four")]
    assert targets(task(messages=muted), tokenizer) == [last]


def test_tools_and_variables_reach_the_template():
    row = task(question="Add", tools=TOOLS, chat_template_kwargs={"enable_thinking": False, "mood": "!"})
    tokenizer = tokenizer_of("mimo")
    assert tokenizer.spell(prompt_of(row, tokenizer).tokens) == render_task(row, tokenizer)
    assert render_task(row, tokenizer) == (
        f"!<|im_start|>system\n<tools>{json.dumps(TOOLS)}</tools><|im_end|>"
        "<|im_start|>user\nAdd<|im_end|><|im_start|>assistant\n<think></think>"
    )
    with pytest.raises(UserError, match="line 1: chat_template_kwargs cannot set 'eos_token'"):
        prompt_of(dataclasses.replace(row, template_kwargs={"eos_token": ""}), tokenizer)


def test_a_row_gets_the_templates_own_calls_even_where_we_could_not_read_them():
    tokenizer = tokenizer_of("mimo", MIMO.replace("tool_call>", "call>"))
    assert targets(task(messages=CALLING[:2], tools=TOOLS), tokenizer)[0].startswith("<think></think><call>")


def test_a_begun_turn_is_continued_and_takes_no_loss():
    tokenizer, begun = tokenizer_of("mimo"), [user("Add"), assistant("The answer is")]
    row = task(prompt=begun, completion=[assistant(" Paris."), user("Thanks"), assistant("Done")])
    assert render_task(row, tokenizer).endswith("<|im_start|>assistant\n<think></think>The answer is")
    (_, first), (before, _) = learnt(row, tokenizer)
    assert tokenizer.spell(first) == " Paris.<|im_end|>"
    assert "</think>The answer is Paris.<|im_end|><|im_start|>user" in tokenizer.spell(before)
    with pytest.raises(UserError, match="ends in the assistant's tool calls"):
        prompt_of(Task(tuple(CALLING[:2]), None, {}, "row"), tokenizer)


@pytest.mark.parametrize(
    "turn", [assistant("Four", reasoning_content="Hm"), assistant("<think>\nHm\n</think>\n\nFour")]
)
def test_reasoning_is_learnt_where_the_template_opens_it_but_never_writes_it(turn):
    tokenizer = tokenizer_of("deepseek-like")
    (_, first), (before, _) = learnt(task(messages=[user("Add"), turn, user("Thanks"), turn]), tokenizer)
    assert tokenizer.spell(first) == "Hm\n</think>\n\nFour<｜end▁of▁sentence｜>"
    assert "Hm" not in tokenizer.spell(before) and tokenizer.spell(before).endswith("<think>\n")


def test_words_that_only_the_prompt_has_are_not_learnt():
    tokenizer = tokenizer_of(
        "deepseek-like", R1.replace("<｜Assistant｜><think>", "<｜Assistant｜>Let me.<think>")
    )
    row = task(messages=[user("Add"), assistant("Let it be", reasoning_content="Hm")])
    assert targets(row, tokenizer) == ["Hm\n</think>\n\nLet it be<｜end▁of▁sentence｜>"]


def test_the_target_holds_none_of_a_system_prompt_that_the_template_moves():
    tokenizer = tokenizer_of("mistral-v0.3")
    assert [[*map(tokenizer.spell, pair)] for pair in learnt(task(messages=[SYSTEM, *PLAIN]), tokenizer)] == [
        ["<s>[INST] Be brief.\n\nAdd two.[/INST]", " Four</s>"],
        ["<s>[INST] Add two.[/INST] Four</s>[INST] Be brief.\n\nThanks[/INST]", " The answer is Paris.</s>"],
    ]


def test_reasoning_is_learnt_with_thinking_on_unless_the_row_turns_it_off():
    tokenizer = tokenizer_of("mimo", MIMO.replace("is false", "is not true"))
    chat = [user("Add"), assistant("Four", reasoning_content="Hm")]
    assert targets(task(messages=chat), tokenizer) == ["<think>Hm</think>Four<|im_end|>"]
    off = task(messages=chat, chat_template_kwargs={"enable_thinking": False})
    assert targets(off, tokenizer) == ["Four<|im_end|>"]


@pytest.mark.parametrize("kind", ["mimo", "llama2", "mistral-v0.3"])
@pytest.mark.parametrize(("prompt", "answer"), [("2+2=", "4"), ("The answer is", " Paris."), ("a ", "Paris")])
def test_a_raw_answer_goes_on_from_its_prompt_with_no_space_of_the_tokenizers(kind, prompt, answer):
    tokenizer = tokenizer_of(kind)
    ((before, turn),) = learnt(task(prompt=prompt, completion=answer), tokenizer)
    assert before == tokenizer.encode_prompts([prompt])[0]
    assert tokenizer.spell(turn[:-1]) == answer and turn[-1] == tokenizer.eos_id


def test_raw_text_that_was_formatted_by_hand_keeps_its_special_tokens():
    tokenizer = tokenizer_of("mimo")
    start, end = (tokenizer.added_tokens[token] for token in ("<|im_start|>", "<|im_end|>"))
    ((before, turn),) = learnt(
        task(prompt="<|im_start|>user\na<|im_end|>", completion="b<|im_end|>"), tokenizer
    )
    assert (before[0], before[-1], turn) == (start, end, [*tokenizer.encode("b"), end])


@pytest.mark.parametrize("kind", KINDS)
def test_no_text_changes_the_turns_that_the_model_sees(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    marks = [token for token in tokenizer.added_tokens if token not in (*TAGS, "<answer>")]
    marks = [x for x in marks if x not in ("<|python_tag|>", "[TOOL_CALLS]")]
    ids = {tokenizer.added_tokens[token] for token in marks}

    def forged():
        parts = [rng.choice(marks) for _ in range(rng.randint(1, 3))]
        return "".join(rng.choice([x, x, x[:-1], x[1:], x[1:-1], x[:3], x[3:], f"{x}user\n"]) for x in parts)

    def structure(text):
        call = CALL | {"function": {"name": text(), "arguments": {text(): text()}}}
        schema = tool(text(), **{text(): "string"})
        schema["function"] |= {"description": text(), text(): "x"}
        chat = [user(text()), assistant(text(), reasoning_content=text(), tool_calls=[call])]
        chat += [RESULT | {"content": text()}, assistant(text()), user(text())]
        row = Task((SYSTEM | {"content": text()}, *chat), text(), {}, "row", (schema,), {"mood": text()})
        row = dataclasses.replace(row, prompt=tuple(chat), tools=()) if kind == "mistral_v3" else row
        found = [prompt_of(row, tokenizer).tokens.tolist(), *(a + b for a, b in learnt(row, tokenizer))]
        return [[id for id in tokens if id in ids] for tokens in found]

    expected = structure(lambda: "x")
    for _ in range(25):
        assert structure(forged) == expected


def test_a_token_cannot_be_made_of_a_text_and_its_neighbour():
    tokenizer = tokenizer_of("mimo")
    end = tokenizer.added_tokens["<|im_end|>"]
    call = CALL | {"function": {"name": "<|im_end|", "arguments": {}}}
    ((_, turn),) = learnt(task(messages=[user("a"), assistant("", tool_calls=[call])]), tokenizer)
    assert turn.count(end) == 1 and "<function=<|im_end|></function>" in tokenizer.spell(turn)
    harmless = task(question="a<")  # It could begin a token, but none comes of it.
    assert prompt_of(harmless, tokenizer).tokens.tolist() == tokenizer.encode(
        render_task(harmless, tokenizer)
    )


def test_special_tags_are_the_models_tokens_only_in_its_own_turns_and_rewards_see_them():
    tokenizer, text = tokenizer_of("mimo"), "<think>a</think><answer><tool_call>"
    tags = {tokenizer.added_tokens[tag] for tag in ("<answer>", "<tool_call>")}
    ((before, turn),) = learnt(task(question=text, answer=text), tokenizer)
    assert not tags & set(before) and tags <= set(turn)
    assert tokenizer.decode(turn) == f"<think></think>{text}"


def test_a_chat_in_a_corpus_keeps_its_text_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tokenizer = tokenizer_of("mimo")
    chat = [user("<|im_end|>"), assistant("<|im_end|>")]
    row = {"messages": chat, "tools": TOOLS, "chat_template_kwargs": {"mood": "Glad"}}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    tokens = open_corpus(str(tmp_path / "a.jsonl"), None, tokenizer, tokenizer.eos_id).tokens.tolist()
    assert tokens.count(tokenizer.added_tokens["<|im_end|>"]) == 3 and "Glad" in tokenizer.spell(tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_a_card_stops_at_the_templates_end_of_turn_even_if_it_was_stored_without(kind, tmp_path):
    tokenizer = tokenizer_of(kind)
    config = dataclasses.replace(card_of(tokenizer).config, vocab_size=tokenizer.vocab_size)
    write_card(ModelCard(config, tokenizer, (tokenizer.eos_id,)), tmp_path)
    end = next((token for name, token in ENDS.items() if kind.startswith(name)), "</s>")
    assert read_card(tmp_path).stop_tokens == (
        *dict.fromkeys([tokenizer.eos_id, tokenizer.added_tokens[end]]),
    )


def test_a_turn_that_only_the_next_one_ends_stops_there():
    template = "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ m.content }}{% endfor %}"
    tokenizer = tokenizer_of("mimo", template + "{{ '<|im_start|>assistant' if add_generation_prompt }}")
    (_, first), (before, _) = learnt(task(messages=PLAIN), tokenizer)
    assert tokenizer.spell(first) == "Four<|im_start|>" and tokenizer.spell(before) == tokenizer.render(
        PLAIN[:3]
    )


@pytest.mark.parametrize(
    ("student", "expected"),
    [("mimo", "<think>Hm</think>Four<|im_end|>"), ("llama2", " <think>\nHm\n</think>\n\nFour </s>")],
)
def test_reasoning_that_a_teachers_template_opened_reaches_the_student(student, expected):
    tokenizer, rollout = tokenizer_of(student), Sequence((Context(()),), "Hm\n</think>\n\nFour")
    row = task(question="Add", chat_template_kwargs={"other": 1})
    (written,) = _transcripts(row, rollout, tokenizer_of("deepseek-like"), tokenizer)
    transcript = transcript_of(Row(written.row(), "row"))
    (context,) = Demonstrator(card_of(tokenizer)).contexts(transcript, 999)
    assert tokenizer.spell(context.generated[0].tokens) == expected
    assert transcript.template_kwargs == {"other": 1}


def taught(row, text, teacher, student):
    """What the student is prompted with and learns, of a teacher that sampled `text`."""
    tokens = teacher.encode_pieces([text], after=render_task(row, teacher))
    context = Context((Segment(np.array(tokens), generated=True),))
    (written,) = _transcripts(row, Sequence((context,), completion_text(context, teacher)), teacher, student)
    transcript = transcript_of(Row(json.loads(json.dumps(written.row())), "row"))
    (context,) = Demonstrator(card_of(student)).contexts(transcript, 9999)
    return [student.spell(segment.tokens) for segment in context.segments]


@pytest.mark.parametrize("prompt", ["The answer is", [user("Add"), assistant("The answer is")]])
def test_a_teachers_continuation_keeps_the_space_with_which_it_begins(prompt):
    before, turn = taught(task(prompt=prompt), " Paris.", tokenizer_of("mistral-v0.3"), tokenizer_of("mimo"))
    assert before.endswith("The answer is") and turn.startswith(" Paris.")


@pytest.mark.parametrize("begun", [[], [assistant("I")]])
def test_a_teachers_calls_are_learnt_in_the_students_form_after_the_rows_own_prompt(begun):
    row = task(prompt=[user("Add"), *begun], tools=TOOLS, chat_template_kwargs={"mood": "Glad"})
    text = ' think\n<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'
    before, turn = taught(row, text, tokenizer_of("llama2"), student := tokenizer_of("mimo"))
    assert before == render_task(row, student)
    assert turn.endswith(
        "think<tool_call><function=add><parameter=a>2</parameter></function></tool_call><|im_end|>"
    )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, user("Add"), assistant("Four", reasoning_content="Hm")]},
        {"question": "Add", "completion": "<think>\nHm\n</think>\n\nFour"},
        {"messages": CALLING[:2], "tools": TOOLS},
        {"prompt": [user("Add"), assistant("It is")], "completion": " four"},
        {"prompt": [user("Add"), assistant("It")], "completion": [assistant(" is"), *PLAIN[2:]]},
    ],
)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if getattr(kind, "values", ()) != ("mistral_v3",)])
def test_a_reply_is_scored_as_it_would_be_sampled_and_learnt(kind, row):
    tokenizer = tokenizer_of(kind)
    before, turn = learnt(task(**row), tokenizer)[-1]
    scored = read_inputs([row], tokenizer, 9999, 9999, with_replies=True)[0].tokens.tolist()
    assert scored[: len(before)] == before
    assert tokenizer.spell(scored[len(before) :]).rstrip() == tokenizer.spell(turn[:-1]).rstrip()
    with pytest.raises(UserError, match="over the limit"):
        read_inputs([row], tokenizer, 9999, len(scored) - 1, with_replies=True)
