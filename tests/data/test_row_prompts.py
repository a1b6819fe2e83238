"""No column that a task needs is dropped."""

import json
import random

import pyarrow
import pytest
from pyarrow import parquet

from mimo_jax.data.fingerprints import released_fingerprint
from mimo_jax.data.row_options import RowOptions
from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import fingerprint, load_tasks, task_from_row
from mimo_jax.data.transcripts import transcript_of
from mimo_jax.errors import UserError
from mimo_jax.stages.demonstrations import transcript_for


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def model(text, **more):
    return {"role": "assistant", "content": text, **more}


def task_of(values, **options):
    return task_from_row(Row(values, "here"), **options)


@pytest.fixture
def load(tmp_path):
    def load(rows, **options):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return load_tasks(tmp_path / "a.jsonl", **options)

    return load


CATS = {"instruction": "How many cats?", "context": "Ann has 4 cats.", "response": "4"}
SHAREGPT = [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


@pytest.mark.parametrize(
    ("values", "prompt"),
    [
        ({"system": "Be brief.", "question": "Q"}, [system("Be brief."), user("Q")]),
        ({"System Prompt": "S", "prompt": "Q"}, [system("S"), user("Q")]),
        ({"system": "S", "messages": [user("Q")]}, [system("S"), user("Q")]),
        ({"system": "S", "messages": [system("S"), user("Q")]}, [system("S"), user("Q")]),
        ({"system": "S", "messages": [system("T"), user("Q")]}, [system("S\n\nT"), user("Q")]),
        ({"system": "", "question": "Q"}, [user("Q")]),
        (CATS, [user("Ann has 4 cats.\n\nHow many cats?")]),
        ({"question": "Q", "context": "C"}, [user("C\n\nQ")]),
        ({"question": "Q", "context": ["C", "D"]}, [user("C\n\nD\n\nQ")]),
        ({"question": "Q", "context": {"title": ["é"]}}, [user('{"title": ["é"]}\n\nQ')]),
        ({"Question": "Q", "Passage": "P", "instruction": "I"}, [user("I\n\nP\n\nQ")]),
        ({"question": "Ann has  4. Q", "context": "Ann has 4."}, [user("Ann has  4. Q")]),
        ({"prompt": "Q", "context": "C"}, "C\n\nQ"),
        ({"prompt": [system("S"), user("Q")], "context": "C"}, [system("S"), user("C\n\nQ")]),
        ({"question": "Q", "choices": ["x", "y"]}, [user("Q\n\nA. x\nB. y")]),
        ({"question": "x or y?", "choices": ["x", "y"], "answer": "B"}, [user("x or y?\n\nA. x\nB. y")]),
        ({"question": "Q (A) x (B) y", "choices": ["x", "y"]}, [user("Q (A) x (B) y")]),
        ({"question": "Q", "choices": "['x', 'y']"}, [user("Q\n\nA. x\nB. y")]),
        ({"question": "Q", "choices": "['x' 'y']"}, [user("Q\n\n['x' 'y']")]),
        ({"question": "Q", "options": ["A)1", "B)2"]}, [user("Q\n\nA)1\nB)2")]),
        ({"question": "Q", "options": {"A": "x", "B": "y"}}, [user("Q\n\nA. x\nB. y")]),
        ({"question": "Q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}}, [user("Q\n\n1. x\n2. y")]),
        ({"question": "Q", "A": "x", "B": "y", "C": "z"}, [user("Q\n\nA. x\nB. y\nC. z")]),
        ({"question": "Q", "A": "x", "C": "y", "D": "z"}, [user("Q\n\nA. x\nC. y\nD. z")]),
        ({"question": "Q", "option_a": "x", "option_b": "y"}, [user("Q\n\nA. x\nB. y")]),
        ({"question": "Q", "A": 1, "B": 2, "options": {"tolerance": 1}}, [user("Q")]),
        (
            {"instruction": "Q", "input": "I", "system": "S", "history": [["q", "a"]]},
            [system("S"), user("q"), model("a"), user("Q\n\nI")],
        ),
        ({"question": "Q", "history": '[["q", "a"]]'}, [user("q"), model("a"), user("Q")]),
        ({"question": "Q", "history": []}, [user("Q")]),
        ({"question": "Q", "instruction": "I", "input": "1 2"}, [user("I\n\nQ\n\n1 2")]),
        ({"question": "Add 10 and 200.", "input": "10 and 200"}, [user("Add 10 and 200.")]),
        ({"question": "Is it over 15?", "context": "5"}, [user("5\n\nIs it over 15?")]),
        ({"messages": [user("Hi"), model("A")], "instruction": "Hi"}, [user("Hi")]),
        (
            {"messages": [user("ok then")], "history": [["ok", "ok"]]},
            [user("ok"), model("ok"), user("ok then")],
        ),
        (
            {"messages": [user("q"), model("a"), user("Q")], "history": [["q", "a"]]},
            [user("q"), model("a"), user("Q")],
        ),
        ({"system": [{"type": "text", "text": "S"}], "messages": [user("Q")]}, [system("S"), user("Q")]),
        ({"conversations": SHAREGPT}, [system("S"), user("Q")]),
        ({"messages": json.dumps([user("Q")])}, [user("Q")]),
        ({"prompt": "Q", "messages": [system("S"), user("Q"), model("A")]}, [system("S"), user("Q")]),
        ({"prompt": [user("Q"), model("So")]}, [user("Q"), model("So")]),
        ({"prompt": [user("q"), model("a"), user("Q")]}, [user("q"), model("a", weight=0), user("Q")]),
    ],
)
def test_the_prompt_has_all_that_the_row_gives(values, prompt):
    task = task_of(values)
    assert task.prompt == (prompt if isinstance(prompt, str) else tuple(prompt))
    assert task.columns == values


@pytest.mark.parametrize(
    ("values", "answer", "target"),
    [
        ({"messages": [user("Q"), model("So 4.")], "answer": "4"}, "4", [model("So 4.")]),
        ({"problem": "Q", "messages": [user("Q"), model("So 4.")], "answer": 4}, 4, [model("So 4.")]),
        ({"messages": [user("Q"), model("A")], "answer": None}, "A", [model("A")]),
        ({"messages": [user("Q"), model("A")], "label": True}, "A", [model("A")]),
        ({"messages": [user("Q"), model("")], "answer": "4"}, "4", []),
        ({"messages": [user("Q"), model(None, tool_calls=[CALL])]}, None, [model("", tool_calls=[CALL])]),
        ({"conversations": SHAREGPT}, "A", [model("A")]),
        (
            {"prompt": [user("Q")], "completion": [model("A", thinking="T")]},
            "A",
            [model("A", reasoning_content="T")],
        ),
        ({"prompt": [user("Q")], "completion": [model("So 4.")], "answer": "4"}, "4", [model("So 4.")]),
        ({"question": "Q", "response": "So 4.", "answer": "4"}, "4", [model("So 4.")]),
        (CATS, "4", []),
        ({"instruction": "Q", "output": "So 4.", "answer": "4"}, "4", [model("So 4.")]),
        ({"input": "Q", "output": "A", "label": "safe"}, "safe", [model("A")]),
        ({"problem": "Q", "solution": "print(4)", "output": "4"}, "print(4)", []),
        ({"question": "Q", "label": False}, False, []),
        ({"messages": [user("Q"), model(None, refusal="No.")]}, "No.", [model("No.")]),
        (
            {"messages": [user("Q"), model("A", reasoning_content="", thinking="T")]},
            "A",
            [model("A", reasoning_content="T")],
        ),
    ],
)
def test_the_reference_is_the_answer_and_the_models_turn_is_the_target(values, answer, target):
    task = task_of(values)
    assert (task.answer, task.target) == (answer, tuple(target))


@pytest.mark.parametrize(
    ("answers", "listed"),
    [
        (["B", "A"], "A. 1\nB. 7"),
        ([0, 1], "0. 1\n1. 7"),
        (["1", "0"], "0. 1\n1. 7"),
        ([1, 2], "1. 1\n2. 7"),
        (["1", "7"], "- 1\n- 7"),
    ],
)
def test_choices_are_labelled_as_the_answers_name_them(load, answers, listed):
    tasks = load([{"question": "Q", "choices": ["1", "7"], "answer": answer} for answer in answers])
    assert [(task.prompt, task.answer) for task in tasks] == [((user(f"Q\n\n{listed}"),), x) for x in answers]


@pytest.mark.parametrize(
    ("names", "answers", "labels"),
    [
        ("A B C", [0, 2], "0. 1. 2."),
        ("A B C", [1, 3], "1. 2. 3."),
        ("A C D", ["A", "D"], "A. C. D."),
        ("A B C", ["x", "z"], "- - -"),
        ("option1 option2 option3", ["B", "A"], "A. B. C."),
        ("option1 option2 option3", [1, 2], "1. 2. 3."),
        ("option1 option2 option3", [0, 2], "0. 1. 2."),
    ],
)
def test_the_names_of_columns_do_not_label_choices_against_the_answers(load, names, answers, labels):
    row = dict(zip(names.split(), "xyz", strict=True))
    listed = "\n".join(map(" ".join, zip(labels.split(), "xyz", strict=True)))
    for task in load([{"question": "Q", "answer": answer, **row} for answer in answers]):
        assert task.prompt == (user(f"Q\n\n{listed}"),)


def test_letters_are_not_offered_where_the_reward_wants_a_choices_text(load):
    (task,) = load([{"question": "Q", "options": {"A": "x", "B": "y"}, "answer": "y", "answer_idx": "B"}])
    assert task.prompt == (user("Q\n\n- x\n- y"),)


def learnt_texts(values):
    """By SFT, from a task and from a transcript alike."""
    as_task, as_transcript = transcript_for(task_of(values)), transcript_of(Row(values, "here"))
    assert as_task.learnt == as_transcript.learnt
    return [as_transcript.messages[at]["content"] for at in as_transcript.learnt]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("train", "training", "trainable", "loss")),
        *((key, 0, 1) for key in ("weight", "loss_mask", "step_loss_mask")),
        ("masked", True, False),
    ],
)
def test_a_turn_that_any_trainers_flag_rules_out_is_not_learnt(key, off, on):
    chat = [user("Q"), model("Bad", **{key: off}), user("No"), model("Good", **{key: on})]
    assert learnt_texts({"messages": chat}) == ["Good"]


@pytest.mark.parametrize("column", ["completion", "response"])
def test_a_reply_beside_an_unanswered_chat_is_learnt(column):
    assert learnt_texts({"messages": [user("q"), model("a"), user("Q")], column: "A"}) == ["a", "A"]
    assert learnt_texts({"messages": [user("Q"), model("A")], column: "A"}) == ["A"]


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": "Q", "completion": "A"},
        {"prompt": [user("Q")], "completion": [model("A")]},
        {"messages": [user("Q"), model("A")]},
    ],
)
def test_a_reply_that_kto_labels_undesirable_is_not_learnt(values):
    for good, bad in ((True, False), ("True", "False")):
        assert learnt_texts(values | {"label": good}) == ["A"]
        for read in (lambda row: transcript_for(task_from_row(row)), transcript_of):
            with pytest.raises(UserError, match="here has the label false"):
                read(Row(values | {"label": bad}, "here"))


@pytest.mark.parametrize("answer", [["Paris", "paris"], {"value": "Paris", "aliases": []}])
def test_a_list_of_accepted_answers_is_not_learnt_as_python_prints_it(answer):
    with pytest.raises(UserError, match=r"here has the answer .* which is not one text"):
        transcript_for(task_of({"question": "Q", "answer": answer}))
    assert transcript_for(task_of({"question": "Q", "answer": [1, 2]})).messages[-1] == model("[1, 2]")


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_a_call_keeps_its_arguments_under_any_usual_name(key):
    call = {"id": "c", "name": "add", key: {"a": 1}}
    for tools in ([{"name": "add", "input_schema": {"type": "object"}}], TOOL, json.dumps(TOOL)):
        task = task_of({"messages": [user("Q"), model(None, tool_calls=[call])], "tools": tools})
        assert (task.target, task.tools) == ((model("", tool_calls=[CALL]),), (TOOL,))


def test_a_call_whose_arguments_cannot_be_found_is_refused():
    with pytest.raises(UserError, match="has 'values' but no \"arguments\""):
        task_of({"messages": [user("Q"), model(None, tool_calls=[{"name": "add", "values": {"a": 1}}])]})


def test_columns_can_be_named_or_left_out():
    values = {"question": "Q", "context": "C", "system": "S", "notes": "N", "tools": [{"x": 1}]}
    with pytest.raises(UserError, match=r"column 'tools' has the tool .*columns\.tools=none"):
        task_of(values)
    columns = {"context": "notes", "system": "none", "tools": "none"}
    assert task_of(values, columns=columns).prompt == (user("N\n\nQ"),)
    assert task_of({"conversations": SHAREGPT, "answer": "B"}, columns={"answer": "none"}).answer == "A"
    assert task_of({"question": "Q", "system": "S"}, system_prompt="T").prompt == (system("T"), user("Q"))
    assert task_of({"question": "Q", "system": "S"}, prompt_format="text").prompt == "S\n\nQ"
    with pytest.raises(UserError, match=r"has history.*columns\.history=none"):
        task_of({"question": "Q", "history": [["q", "a"]]}, prompt_format="text")


def test_each_column_that_joins_the_prompt_or_goes_unseen_is_named(load, capsys):
    load([{"question": "Q", "id": 1, "solution": "s", "answer": "a"}])
    assert not capsys.readouterr().err
    load([{"question": "Q", "context": "C"}, {"question": "Q", "schema": "CREATE TABLE t"}])
    joined, unseen = capsys.readouterr().err.splitlines()
    assert "takes in the column 'context'" in joined
    assert "does not see the column 'schema'" in unseen and "prompt_template" in unseen


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{question} ({Meta.unit})", "Q (kg)"),
        (
            r"{question} In \boxed{}, \boxed{{}} or \boxed{{answer}}",
            r"Q In \boxed{}, \boxed{} or \boxed{answer}",
        ),
        ('{question} {"a": {"b": 1}}', 'Q {"a": {"b": 1}}'),
        ("{choices}|{hint}|{question}", "A. x\nB. y||Q"),
    ],
)
def test_a_template_is_the_whole_prompt(template, text):
    values = {"question": "Q", "context": "C", "choices": ["x", "y"], "hint": None, "meta": {"unit": "kg"}}
    assert task_of(values, prompt_template=template).prompt == (user(text),)
    assert task_of(values, prompt_template=template, prompt_format="text").prompt == text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{questoin}", "no column 'questoin'; did you mean 'question'"),
        ("{question.__class__}", "no column"),
        (r"{question} \boxed{answer}", "would show the model its answer"),
        ("{{ question }}", "names no column"),
        ("{messages}", "holds a chat"),
        ("Say {hint}", "column 'hint' is empty"),
    ],
)
def test_a_mistake_in_a_template_is_named(template, message):
    with pytest.raises(UserError, match=message):
        task_of(
            {"question": "Q", "answer": "A", "hint": "", "messages": [user("Q")]}, prompt_template=template
        )


def test_a_columns_text_stays_text_in_a_template():
    rng = random.Random(0)
    for _ in range(200):
        a, b = ("x" + "".join(rng.choices(["{", "}", "a", "b", "answer", "\\1", "%s"], k=6)) for _ in "ab")
        task = task_of({"a": a, "b": b, "answer": "A"}, prompt_template="{a} {b}", prompt_format="text")
        assert task.prompt == f"{a} {b}"


def test_tools_and_the_templates_variables_reach_tasks_and_transcripts():
    values = {"messages": [user("Q"), model("A")], "tools": json.dumps([TOOL])}
    values["chat_template_kwargs"] = {"enable_thinking": True}
    options = {"chat_template_kwargs": {"enable_thinking": "false", "effort": "none", "budget": "8"}}
    transcript = transcript_of(Row(values, "here"), RowOptions(**options))
    for read in (task_of(values, **options), transcript):
        assert read.tools == (TOOL,)
        assert read.template_kwargs == {"enable_thinking": True, "effort": "none", "budget": 8}
    assert transcript_of(Row(transcript.row(), "here")) == transcript
    assert task_of({"question": "Q"}, **options).template_kwargs["enable_thinking"] is False
    with pytest.raises(UserError, match="has 'messages', which follows from the row"):
        task_of({"question": "Q", "chat_template_kwargs": {"messages": []}})


def test_parquets_padding_reaches_no_template(tmp_path):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {key: 1}}} for key in "ab"]
    rows = [
        {"question": "Q", "tools": [t], "chat_template_kwargs": t["function"]["parameters"]} for t in tools
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = [(task.tools, task.template_kwargs) for task in load_tasks(tmp_path / "a.parquet")]
    assert found == [((tools[0],), {"a": 1}), ((tools[1],), {"b": 1})]


def test_a_transcript_is_read_as_whole_as_a_task():
    def read(values, **options):
        transcript = transcript_of(Row(values, "here"), RowOptions(**options))
        return [*transcript.messages], transcript.learnt, transcript.raw

    pair = {"prompt": "Q", "completion": "A"}
    assert read(pair) == ([user("Q"), model("A")], (1,), True)
    assert read(pair, prompt_format="chat") == ([user("Q"), model("A")], (1,), False)
    assert read(pair | {"system": "S", "context": "C"}) == (
        [system("S"), user("C\n\nQ"), model("A")],
        (2,),
        False,
    )
    assert read(pair, system_prompt="S") == ([system("S"), user("Q"), model("A")], (2,), False)
    assert read({"conversations": SHAREGPT}, system_prompt="T")[0][0] == system("S")


AS_BEFORE = [
    {"question": "Q", "answer": "4", "hint": [1, None]},
    {"prompt": "Q", "completion": "A"},
    {"prompt": [user("q"), model("a"), user("Q")], "reward_model": {"ground_truth": "4"}},
    {"messages": [system("S"), user("Q"), model("A")], "tools": [TOOL]},
    {"instruction": "Q", "input": "I", "output": "A"},
]
READ_MORE = [
    CATS,
    {"system": "S", "prompt": "Q", "choices": ["x", "y"], "answerKey": "A"},
    {
        "messages": [{"Role": "Developer", "content": [{"text": "S"}]}, user("Q"), model("So 4.")],
        "answer": "4",
    },
    {"instruction": "Q", "history": [["q", "a"]], "output": "A"},
]
OPTIONS = {"system_prompt": "T", "columns": {"answer": "answer"}}


def test_the_hashes_that_the_release_stored_are_still_known(load):
    """The digests are what bf703b5's `fingerprint` gave."""
    assert fingerprint(load(AS_BEFORE)) == "fa3bd432e75b1b2199ae0f3cd80e223754e4bb4e218bb50a2062b1c79c981878"
    for options, digest in (
        ({}, "66cfaa8d06d556dd6510852a43b7a4da8b78a4b9166038cc8c16487950342306"),
        (OPTIONS, "4864ab77c9c9c3eebf6284d80e69a5fb2078a15c92a14f003fb07a02d1806d80"),
    ):
        tasks = load(AS_BEFORE + READ_MORE, **options)
        assert released_fingerprint(tasks, RowOptions(**options)) == digest != fingerprint(tasks)
    assert released_fingerprint(load([{"conversations": SHAREGPT}]), RowOptions()) is None


def test_a_table_that_the_release_stripped_is_still_known(tmp_path):
    """The digest is what bf703b5's `fingerprint` gave."""
    (tmp_path / "a.csv").write_text('prompt,completion,hint\n"def one():\n",    return 1," a "\n')
    assert (
        released_fingerprint(load_tasks(tmp_path / "a.csv"), RowOptions())
        == "0c6b69743b9dddf3bf70820650c9026e2ed5a85de8f6b8b63b71abd85799622e"
    )
