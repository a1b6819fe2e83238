"""A workdir is prompted as it was trained."""

import json
import shutil
import types

import pytest
from etils import epath
from support import agents, runs
from support.chats import chat_tokenizer

import mimo_jax
from mimo_jax.config.stored import as_trained, overridden
from mimo_jax.data.inputs import read_inputs
from mimo_jax.data.row_options import RowOptions
from mimo_jax.errors import UserError
from mimo_jax.rollout.tasks import read_tasks
from mimo_jax.training.setup import prepare

TOKENIZER = chat_tokenizer(
    "{% for m in messages %}({{ m.role }}:{{ m.content }}){% endfor %}"
    "{% if add_generation_prompt %}{{ 'quick' if enable_thinking is false else 'slow' }}{% endif %}"
)


@pytest.fixture
def trained(tmp_path):
    def trained(data=None, stage="rl", sources=None, **run):
        config = {"data": data or {}, "sources": sources or {}, "model": {"source": None}}
        (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "config": config, **run}))
        return types.SimpleNamespace(workdir=epath.Path(tmp_path), stage=stage)

    return trained


def seen(options, row, with_replies=False):
    (prompt,) = read_inputs([row], TOKENIZER, 999, 999, options, with_replies)
    return TOKENIZER.spell(prompt.tokens)


@pytest.mark.parametrize(
    ("data", "format", "row", "text"),
    [
        ({}, "text", {"question": "Q"}, "Q"),
        ({}, "text", {"messages": [{"role": "user", "content": "Q"}]}, "(user:Q)slow"),
        ({}, "chat", {"prompt": "Q"}, "(user:Q)slow"),
        ({"system_prompt": "S"}, "chat", {"question": "Q"}, "(system:S)(user:Q)slow"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "chat", {"question": "Q"}, "(user:Q)quick"),
        ({"columns": {"prompt": "ask", "answer": "gold"}}, "chat", {"ask": "Q"}, "(user:Q)slow"),
        ({"columns": {"prompt": "ask", "answer": "gold"}}, "chat", {"question": "Q"}, "(user:Q)slow"),
        ({"prompt_template": "Do {ask}!"}, "chat", {"question": "Q"}, "(user:Do Q!)slow"),
        ({"prompt_template": "Do {ask}!", "prompt_format": "text"}, "text", {"question": "Q"}, "Do Q!"),
        ({"prompt_template": "{a}+{b}"}, "chat", {"a": 1, "b": 2}, "(user:1+2)slow"),
    ],
)
def test_inputs_take_the_runs_form(trained, data, format, row, text):
    assert seen(as_trained(trained(data, prompt_formats={"main": format})), row) == text


def test_arguments_go_over_the_runs(trained):
    data = {"system_prompt": "S", "prompt_template": "{a}+{b}", "chat_template_kwargs": {"x": 1}}
    run, row = as_trained(trained(data, prompt_formats={"main": "chat"})), {"question": "Q"}
    with pytest.raises(UserError, match="needs the columns a, b"):
        seen(run, row)
    assert seen(overridden(run, prompt_template="", prompt_format="text"), row) == "Q"
    variables = overridden(run, chat_template_kwargs={"y": "false"}).chat_template_kwargs
    assert variables == {"x": 1, "y": False}


def test_a_mixture_is_prompted_as_its_sources_agree_or_as_one_of_them(trained, capsys):
    sources = {name: {"data": {"system_prompt": name}} for name in "ab"}
    checkpoint, row = trained(sources=sources, prompt_formats={"a": "chat", "b": "chat"}), {"prompt": "Q"}
    assert seen(as_trained(checkpoint, "b"), row) == "(system:b)(user:Q)slow"
    assert seen(as_trained(checkpoint), row) == "(user:Q)slow"
    assert "choose one with --source" in capsys.readouterr().err


def test_a_model_that_has_seen_only_documents_gets_raw_text(trained):
    assert seen(as_trained(trained(stage="pretrain", prompt_formats={})), {"question": "Q"}) == "Q"


def test_a_workdir_of_the_release_shows_its_form_in_its_rollouts_or_its_rows(trained, tmp_path):
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "rollouts/000001.jsonl").write_text(json.dumps({"task": json.dumps({"prompt": "2+2="})}))
    checkpoint = trained({"train": str(tmp_path / "rows.jsonl")})
    assert as_trained(checkpoint).trained_format == "text"
    shutil.rmtree(tmp_path / "rollouts")
    assert as_trained(checkpoint).trained_format is None
    for column, format in (("prompt", "text"), ("question", "chat")):
        runs.write_jsonl(tmp_path / "rows.jsonl", [{column: "2+2="}])
        assert as_trained(checkpoint).trained_format == format


def test_score_keeps_a_rows_completion():
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert seen(RowOptions(), {"prompt": "Q", "completion": "A"}, with_replies=True) == "QA"
    assert (
        seen(RowOptions(), {"messages": chat}, with_replies=True)
        == seen(RowOptions(), {"messages": chat}) + "A"
    )
    assert seen(RowOptions(), {"messages": chat}) == "(user:Q)slow"


def test_an_environments_rows_are_read_whole_too(tmp_path, capsys):
    row = {"prompt": "Q", "system": "S", "context": "C", "instruction_id_list": ["punctuation:no_comma"]}
    runs.write_jsonl(file := tmp_path / "rows.jsonl", [row | {"kwargs": [{}]}])
    source = agents.source("following", reward="number")

    def read(**options):
        (task,) = read_tasks(file, "train", source.agents, RowOptions(**options))
        assert task.columns["context"] == "C"
        return [message["content"] for message in task.prompt], task.template_kwargs

    assert read(chat_template_kwargs={"a": 1}) == (["S", "C\n\nQ"], {"a": 1})
    assert "takes in the column 'context'" in capsys.readouterr().err
    assert read(columns={"context": "none"}) == (["S", "Q"], {})
    assert read(prompt_template="Say {prompt}", system_prompt="T") == (["T", "Say Q"], {})
    source.close()


def test_a_run_on_raw_text_is_sampled_and_evaluated_on_raw_text(project, capsys):
    runs.write_jsonl("raw.jsonl", [{"prompt": "12", "answer": "7"}, {"prompt": "21", "answer": "7"}] * 4)
    keys = ("data.train=raw.jsonl", "data.eval=none", "steps=1", "reward=exact")
    runs.train("raw", *(f"--config.{key}" for key in keys))

    def scored(row, **options):
        return [*mimo_jax.score("raw", [row], **options)]

    raw = scored({"question": "123"})
    assert len(raw[0]["logprobs"]) == 2
    assert raw == scored({"prompt": "123"}) != scored({"question": "123"}, prompt_format="chat")
    sampled = [
        runs.run("sample", "--model=raw", "--prompt=12", "--max_new_tokens=8", "--n=4", *flags).out
        for flags in ([], ["--prompt_format=text"], ["--prompt_format=chat"])
    ]
    assert sampled[0] == sampled[1] != sampled[2]

    def prompted(prompts, **_):
        given.extend(prompts)
        return [0.0] * len(prompts)

    given = []
    runs.write_jsonl("questions.jsonl", [{"question": "12"}])
    mimo_jax.evaluate("raw", "questions.jsonl", reward=prompted)
    assert set(given) == {"12"}


def test_a_flags_false_reaches_the_tasks_as_false(project):
    keys = {"data.chat_template_kwargs.enable_thinking": "false", "data.prompt_template": "1{question}"}
    setup = prepare(mimo_jax.load_config("tiny.py", keys))
    task = setup.prompts[0].task
    assert task.template_kwargs == {"enable_thinking": False}
    assert task.prompt[0]["content"] == "1" + task.columns["question"]


@pytest.mark.parametrize("command", [["sample", "--prompt=1"], ["eval", "--data=absent.jsonl"]])
def test_too_many_completions_are_refused_before_anything_is_opened(command):
    result = runs.run(*command, "--model=absent", "--n=1000000000")
    assert result.status == 1 and "n must be at most 65,536" in result.err
