import json
import pathlib

import numpy as np
import pytest
from support import runs

import mimo_jax
from mimo_jax.cli import commands
from mimo_jax.inference import scoring
from mimo_jax.loaded.model import LoadedModel

STOP = 1
TOKENS = [[3, 5, 6, 7, 8, 9, 10, 4], [3], [3, 14, 4], [3, 1, 0, 12, 4]]
SAMPLE = ["sample", "--input=tokens.jsonl", "--max_new_tokens=8", "--n=3"]


@pytest.fixture(autouse=True)
def token_file(project):
    runs.write_jsonl("tokens.jsonl", [{"tokens": tokens} for tokens in TOKENS])


def scores(model, rows):
    return [row["logprobs"] for row in mimo_jax.score(model, [{"tokens": tokens} for tokens in rows])]


def assert_scored_alike(model, completions):
    """Each completion has the log-probabilities that `score` gives it after the prompt in its place."""
    whole = [
        prompt + row["tokens"]
        for prompt, row in zip([t for t in TOKENS for _ in range(3)], completions, strict=True)
    ]
    for row, scored in zip(completions, scores(model, whole), strict=True):
        np.testing.assert_allclose(row["logprobs"], scored[-len(row["tokens"]) :], atol=1e-4)


@pytest.mark.cpu
def test_dry_run_shows_the_config_a_prompt_and_its_reward():
    runs.write_jsonl("one.jsonl", [{"q": "717", "a": "177"}, {"q": "1" * 30, "a": "1"}])
    keys = ["data.train=one.jsonl", "data.columns=prompt=q,answer=a", "data.overlong=drop"]
    flags = [f"--config.{key}" for key in (*keys, "rollout.max_prompt_tokens=9")]
    result = runs.run("train", runs.PLAIN, "--dry_run", "--workdir=run", *flags)
    shown = json.loads(result.out)
    assert (shown["prompt"], shown["reward"]) == ("<|user|>717<|assistant|>", 2 + 3 / 16)
    assert shown["rows"] == {"train": 1, "eval": 0} and shown["config"]["rollout"]["max_prompt_tokens"] == 9
    assert "Devices: 8 × cpu" in result.err and "left out 1 of 2 rows" in result.err
    assert result.compiled == 0 and not pathlib.Path("run").exists()


def test_train_prints_only_its_pass_rates(project):
    rates = [
        row["eval/pass_rate"] for row in mimo_jax.read_metrics(project.recipe()) if "eval/pass_rate" in row
    ]
    assert runs.train("recipe", config=runs.RECIPE).out.splitlines() == [
        f"Held-out pass rate at rl step 0: {rates[1]:.1%}",
        f"Held-out pass rate at rl step 4: {rates[-1]:.1%}",
    ]


def test_sample_prints_each_inputs_completions_in_order(project):
    model = f"--model={project.plain('a b@c')}"
    rows = runs.run(*SAMPLE, model).rows
    assert_scored_alike("a b@c", rows)
    assert {row["finish"] for row in rows} == {"stop", "length"}
    for row in rows:
        assert row["finish"] == ("stop" if row["tokens"][-1] == STOP else "length")
        assert STOP not in row["tokens"][:-1] and (row["finish"] == "stop" or len(row["tokens"]) == 8)
        assert row["text"] == "".join(str(token - 5) for token in row["tokens"] if 5 <= token < 15)

    assert runs.run(*SAMPLE, f"{model}@2").rows == rows
    assert runs.run(*SAMPLE, f"{model}@1").rows != rows != runs.run(*SAMPLE, model, "--seed=1").rows
    greedy, best = (
        [row["tokens"] for row in runs.run(*SAMPLE, model, flag).rows]
        for flag in ("--temperature=0", "--top_k=1")
    )
    assert greedy == best and greedy[0] == greedy[1] == greedy[2]


def test_a_prompt_is_a_users_turn_and_ends_with_the_models_positions(project):
    flags = ["sample", f"--model={project.plain()}", "--n=12"]
    runs.write_jsonl("turn.jsonl", [{"tokens": [3, *[6] * 42, 4]}])
    rows = runs.run(*flags, "--input=turn.jsonl").rows
    assert max(len(row["tokens"]) for row in rows) == 48 - 44
    assert runs.run(*flags, "--prompt", "1" * 42).out.splitlines() == [row["text"] for row in rows]


def test_speculation_samples_from_the_policy(project):
    model = f"--model={project.recipe()}"
    assert_scored_alike("recipe", runs.run(*SAMPLE, model, "--draft").rows)
    assert "blocks of 2 to 3" in runs.run(*SAMPLE, model, "--draft=4").error


def test_a_rows_score_does_not_depend_on_its_neighbours(project):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 16, length) for length in (1, 48, 2, *[40] * 12, 1)]
    together = scores(project.plain(), rows)
    assert [len(logprobs) for logprobs in together] == [len(tokens) - 1 for tokens in rows]
    for place in (0, 1, 2, -2):
        np.testing.assert_allclose(scores("plain", [rows[place]])[0], together[place], atol=1e-5)
    with pytest.raises(mimo_jax.UserError, match="input 1 is 'text'"):
        next(mimo_jax.score("plain", ["text"]))


def test_rows_are_scored_tightly_packed_and_in_their_order(project, monkeypatch):
    rng, model, passes = np.random.default_rng(0), project.plain(), []
    rows = [rng.integers(0, 16, length) for length in (41, 41, 41, 25, 1, 25, 25, 41, 25)]
    alone, score = [scores(model, [row])[0] for row in rows[2:6]], LoadedModel.score

    def counted(self, examples, shape):
        found = score(self, examples, shape)
        passes.extend([shape.tokens] * len(found))
        return found

    monkeypatch.setattr(LoadedModel, "score", counted)
    monkeypatch.setattr(scoring, "_SCORE_WIDTH", 64)
    for group_tokens, count in ((1000, 4), (150, 5)):  # In all, the rows fill four passes exactly.
        monkeypatch.setattr(scoring, "_GROUP_TOKENS", group_tokens)
        passes.clear()
        np.testing.assert_allclose(np.hstack(scores(model, rows)[2:6]), np.hstack(alone), atol=1e-5)
        assert passes == [64] * count


def test_numbers_that_json_lacks_are_printed_as_null(capsys):
    commands._print_rows([{"a": [0.5, float("nan")], "b": float("-inf")}, {"a": "NaN"}])
    assert capsys.readouterr().out == '{"a": [0.5, null], "b": null}\n{"a": "NaN"}\n'


def test_a_long_row_is_padded_by_less_than_half():
    widths = {tokens: scoring._score_width(tokens) for tokens in range(1025, 20_000)}
    assert all(tokens <= width < 1.5 * tokens for tokens, width in widths.items())
    assert len(set(widths.values())) <= 12


def test_an_export_scores_samples_and_trains_like_its_run(project):
    assert runs.run("export", f"--model={project.recipe()}", "--out=my export").out == "my export\n"
    assert "not an empty folder" in runs.run("export", "--model=recipe", "--out=my export").error
    score = ["score", "--input=tokens.jsonl"]
    expected = runs.run(*score, "--model=recipe").rows
    assert runs.run(*score, "--model=my export").rows == expected
    source = ["--config.model.architecture=None", "--config.model.source=my export"]
    assert runs.run("train", runs.RECIPE, "--dry_run", *source).status == 0

    for file in pathlib.Path("my export").iterdir():
        if file.name.startswith(("tokenizer", "chat_template")):
            file.unlink()
    assert runs.run(*score, "--model=my export").rows == expected
    rows = runs.run(*SAMPLE, "--model=my export").rows
    assert {row["text"] for row in rows} == {None}
    assert_scored_alike("recipe", rows)
    assert "no tokenizer.json" in runs.run("sample", "--model=my export", "--prompt=1").error


def test_eval_counts_what_sample_gives(project):
    flags = [f"--model={project.plain()}", "--n=3", "--seed=5"]
    run_settings = ["--max_new_tokens=6", "--top_p=0.9"]
    texts = [
        row["text"] for row in runs.run("sample", "--input=my data/test.csv", *flags, *run_settings).rows
    ]
    passed = np.reshape(["7" in text for text in texts], (4, 3))
    (row,) = runs.run("eval", "--data=my data/test.csv", "--reward=ideas.py:sevens", *flags).rows
    assert (
        row["pass_rate_low"] < row["pass_rate"] == row["average@3"] == passed.mean() < row["pass_rate_high"]
    )
    assert (row["tasks"], row["pass@3"]) == (4, passed.any(axis=1).mean())


@pytest.mark.plots
def test_report_writes_a_page_for_one_run_or_for_several(project, monkeypatch):
    first, second = project.plain("run @1"), project.recipe()
    (first / "report.html").unlink()
    assert runs.run("report", first).out == f"{first / 'report.html'}\n"
    assert "<svg" in (first / "report.html").read_text()
    monkeypatch.setenv("HOME", str(pathlib.Path.cwd()))
    assert runs.run("report", first, second, "--out=~/both.html").status == 0
    assert "optimizer.name" in pathlib.Path("both.html").read_text()


@pytest.mark.oracle
def test_transformers_gives_a_trained_nano_the_same_logprobs():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    keys = ["sft.steps=0", "draft.steps=0", "data.eval=None", "data.train=my data/train@1.jsonl"]
    keys += ["reward=ideas.py:sevens", "optimizer.name=adamw", "optimizer.learning_rate=0.01"]
    runs.train("nano", *(f"--config.{key}" for key in keys), config="--config=nano:smoke")
    assert runs.run("export", "--model=nano", "--out=exported").status == 0

    chat = [{"role": "user", "content": "3141592653"}, {"role": "assistant", "content": "1123345569"}]
    tokens = transformers.AutoTokenizer.from_pretrained("exported").apply_chat_template(chat)["input_ids"]
    assert tokens == [3, *(int(x) + 5 for x in "3141592653"), 4, *(int(x) + 5 for x in "1123345569"), STOP]
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained("exported")(torch.tensor([tokens])).logits
    expected = logits[0].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(scores("nano", [tokens])[0], expected, atol=1e-4)
