"""SFT on transcripts, distillation, MOPD2, and recipes of several runs."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from support.chats import chat_ids
from support.runs import PLAIN, assert_same_run, files, rewound, run, train, write_jsonl

import mimo_jax
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.stages.mopd import Mopd, _ratio
from mimo_jax.training.models import identity
from mimo_jax.training.setup import prepare

CHATS = [
    {
        "messages": [
            {"role": role, "content": text}
            for role, text in zip(["user", "assistant"] * 2, turns, strict=True)
        ]
    }
    for turns in (["12", "7", "3", "77"], ["5", "57", "66", "1"])
]
ADAMW = {
    f"{stage}.optimizer.{key}": x
    for stage in ("sft", "distill", "mopd")
    for key, x in (("name", "adamw"), ("learning_rate", 1e-3))
}
MOPD = {"steps": 0, "mopd.steps": 2, "mopd.prompts": 6, "mopd.rollouts": 2, "rollout.max_prompt_tokens": 16}


PREFIXED = MOPD | {"teacher.model": "plain", "teacher.prefixes": "sft", "data.transcripts": "good.jsonl"}
PREFIXED |= {"data.train": None}


def flags(keys):
    return [f"--config.{key}={value}" for key, value in (ADAMW | keys).items()]


def rows_with(workdir, key):
    return [row for row in mimo_jax.read_metrics(workdir) if key in row]


def logprobs(model, contexts):
    """Of the generated tokens, end to end."""
    scored = mimo_jax.score(model, [{"tokens": context.tokens.tolist()} for context in contexts])
    return np.concatenate(
        [row["logprobs"][-len(c.segments[-1].tokens) :] for row, c in zip(scored, contexts, strict=True)]
    )


def test_sft_on_transcripts_alone_learns_the_models_turns(project):
    write_jsonl("chats.jsonl", CHATS)
    keys = {"steps": 0, "sft.steps": 2, "sft.batch": 2, "data.train": None, "model.source": project.plain()}
    keys |= {"data.transcripts": "chats.jsonl", "data.eval_transcripts": "chats.jsonl"}
    shown = json.loads(run("train", PLAIN, "--dry_run", *flags(keys)).out)["transcript"]
    assert [turn["text"] for turn in shown if turn["loss"]] == ["7<|end|>", "77<|end|>"]
    train("sft", *flags(keys))

    tokenizer, learnt = open_model("plain").card.tokenizer, []
    for chat in CHATS:
        tokens = chat_ids(tokenizer, chat["messages"], add_generation_prompt=False)
        (scored,), speaker = mimo_jax.score("plain", [{"tokens": tokens}]), None
        for before, logprob in zip(tokens, scored["logprobs"], strict=False):
            speaker = tokenizer.special_tokens.get(before, speaker)
            learnt += [logprob] * (speaker == "<|assistant|>")
    before, after = rows_with("sft", "eval/loss")
    assert len(learnt) == 10 and after["eval/loss"] < before["eval/loss"]
    assert [before["eval/loss"], rows_with("sft", "loss")[0]["loss"]] == pytest.approx([-np.mean(learnt)] * 2)


def test_a_model_is_its_own_perfect_student_even_under_top_p_and_a_temperature(project):
    keys = MOPD | {
        "mopd.steps": 1,
        "model.source": project.plain(),
        "teacher.model": "plain",
        "reward": "none",
    }
    train("mopd", *flags(keys | {"data.eval": "my data/test.csv"}))
    (row,), first = rows_with("mopd", "loss"), rows_with("mopd", "eval/reverse_kl")[0]
    assert abs(row["reverse_kl"]) < 1e-6 and row["grad_norm"] < 1e-5 and row["candidates/mean_size"] < 15
    assert abs(first["eval/reverse_kl"]) < 1e-6 and "eval/pass_rate" not in first and row["reward"] is None


def test_the_held_out_kl_has_a_standard_error_over_prompts():
    means = np.random.default_rng(0).normal(size=400)
    found = _ratio(np.stack([7 * means, np.full(400, 7)], 1))
    assert found == pytest.approx((means.mean(), means.std() / 20))


@pytest.mark.slow
def test_each_source_learns_from_its_own_teacher_and_resumes_bit_for_bit(project):
    write_jsonl("chats.jsonl", CHATS)
    teachers = {"a": f"{project.plain()}@1", "b": "plain@2"}
    keys = MOPD | {f"sources.{name}.teacher.model": teacher for name, teacher in teachers.items()}
    keys |= {"sources.b.teacher.prefixes": "sft", "sources.b.data.transcripts": "chats.jsonl", "seed": 1}
    keys |= {"rollout.top_p": 1, "rollout.temperature": 1, "sources.b.data.train": None}
    train("mopd", *flags(keys))
    samples, gaps = mimo_jax.read_rollouts("mopd/mopd", 1), []
    for name, teacher in teachers.items():
        own = [s.contexts[0] for sample in samples if sample.source == name for s in sample.sequences]
        gaps.append(np.concatenate([c.segments[-1].logprobs for c in own]) - logprobs(teacher, own))
    row = rows_with("mopd", "loss")[0]
    assert (
        row["reverse_kl"] == pytest.approx(np.concatenate(gaps).mean(), abs=1e-5)
        and row["logprob_gap"] < 1e-5
    )

    later = [sample.prompt.count("<|assistant|>") > 1 for sample in samples]
    assert row["groups/prefixed"] == np.mean(later)
    prefixes = {
        s.prompt for step in (1, 2) for s in mimo_jax.read_rollouts("mopd/mopd", step) if s.source == "b"
    }
    assert prefixes == {
        *(f"<|user|>{question}<|assistant|>" for question in ("12", "5")),
        "<|user|>12<|assistant|>7<|end|><|user|>3<|assistant|>",
        "<|user|>5<|assistant|>57<|end|><|user|>66<|assistant|>",
    }
    train(again := rewound("mopd", "mopd:1"), *flags(keys))
    assert_same_run(again, "mopd")


@pytest.mark.slow
def test_teachers_score_on_the_samplers_devices_while_rollouts_go_on(project):
    keys = MOPD | {"mopd.steps": 4, "teacher.model": project.plain(), "rollout.staleness": 2}
    train("mopd", *flags(keys | {"rollout.devices": 1, "rollout.top_p": 1, "rollout.temperature": 1}))
    assert max(row["groups/scored_ahead"] for row in rows_with("mopd", "loss")) > 0
    trained = [sample for sample in mimo_jax.read_rollouts("mopd/mopd", 1) if sample.rejection is None]
    own = [sequence.contexts[0] for sample in trained for sequence in sample.sequences]
    gaps = np.concatenate([context.segments[-1].logprobs for context in own]) - logprobs("plain", own)
    assert rows_with("mopd", "loss")[0]["reverse_kl"] == pytest.approx(gaps.mean(), abs=1e-5)


def test_rows_have_room_for_the_longest_held_out_rollout(project):
    write_jsonl("long.jsonl", [{"question": "7" * 14}])
    keys = MOPD | {"teacher.model": project.plain(), "data.eval": "long.jsonl"}
    config = mimo_jax.load_config("tiny.py", keys)
    assert Mopd(config).feed(prepare(config)).lengths.context == 16 + 6


def test_a_replaced_folder_is_another_teacher(project):
    for name, step in (("a", 1), ("b", 2), ("c", 2)):
        mimo_jax.export(f"{project.plain(f'run {name}')}@{step}", name)
    a, b, c = (identity(open_model(name)) for name in "abc")
    assert a != b == c


def test_a_workdir_that_was_trained_anew_is_another_teacher(project):
    train("anew", "--config.seed=1")
    anew, first, copy = (identity(open_model(name)) for name in ("anew", project.plain(), project.plain("b")))
    assert anew != first == copy


@pytest.mark.slow
def test_distillation_keeps_the_rewarded_transcripts_across_tokenizers_and_restarts(project):
    keys = {"steps": 0, "distill.steps": 2, "distill.batch": 4, "model.alphabet": "9876543210"}
    keys |= {"teacher.model": project.plain(), "teacher.rollouts": 32, "eval.pass_reward": 1}
    train("small", *flags(keys))
    rows = [
        json.loads(line)
        for line in pathlib.Path("small/transcripts/main/000000.jsonl").read_text().splitlines()
    ]
    answers = [row["messages"][-1]["content"] for row in rows]
    assert answers and all("7" in answer and len(answer) < 6 for answer in answers)
    assert len({json.dumps(row["messages"]) for row in rows}) == len(rows)
    again = rewound("small", "distill:1")
    assert "writes transcripts" not in train(again, *flags(keys)).err
    assert_same_run(again, "small")

    hopeless = run("train", PLAIN, "--workdir=none", *flags(keys | {"eval.pass_reward": 99}))
    assert "none of the teacher plain's rollouts" in hopeless.error and not files("none/transcripts")
    refused = run("train", PLAIN, "--workdir=none", *flags(keys | MOPD)).error
    assert "the teacher plain has another tokenizer than the student (id 5 is '9' in one and '0'" in refused


THEN = """
import mimo_jax

def get_config():
    config = mimo_jax.read_config("tiny.py")
    config.then.better = {"steps": 1}
    teacher = {"model": "run:better", "prefixes": "teacher", "rollouts": 8, "keep": "all"}
    config.then.all = {"model": {"source": "run:main@1"}, "teacher": teacher, "mopd": {"steps": 1}}
    config.rollout.max_prompt_tokens = 16
    return config
"""


@pytest.mark.slow
def test_later_runs_follow_those_they_name_and_resume_after_a_move(project):
    pathlib.Path("several.py").write_text(THEN)
    said = train("first", *flags({}), config="--config=several.py").err
    assert said.index("Then better.") < said.index("Then all.")
    assert [row["stage"] for row in mimo_jax.read_metrics("first/then/all")] == ["mopd"]
    assert all("turn 1" in sample.task.origin for sample in mimo_jax.read_rollouts("first/then/all/mopd", 1))
    shutil.move("first", "moved")
    train("moved", *flags({"then.all.mopd.steps": 2}), config="--config=several.py")
    assert [row["step"] for row in mimo_jax.read_metrics("moved/then/all")] == [1, 2]
    outgrown = flags({"then.better.steps": 2, "then.all.mopd.steps": 3})
    assert (
        "teacher run:better changed"
        in run("train", "--config=several.py", "--workdir=moved", *outgrown).error
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (MOPD, "teacher.model is not set"),
        (MOPD | {"teacher.model": "x", "teacher.prefixes": "sft"}, "data.transcripts is not set"),
        (MOPD | {"mopd.rollouts": 1, "mopd.outcome_weight": 1}, "mopd.outcome_weight compares"),
        (PREFIXED | {"mopd.outcome_weight": 1}, "mopd.outcome_weight has no effect"),
        (PREFIXED | {"rollout.max_prompt_tokens": 30}, "micro_batch.tokens is too small"),
        ({"reward": "none"}, "reward is not set, and this run learns from it"),
        ({"sft.steps": 1, "data.transcripts": "chats.jsonl"}, "chats.jsonl line 2 has no model turn"),
        ({"model.source": "run:main"}, "run:main names an earlier run"),
        ({"then.a.model.source": "run:b"}, "then.a names run:b, which is no run"),
        ({"then.a.model.source": "run:b", "then.b.teacher.model": "run:a"}, "need each other"),
        ({"then.a.steps": 1, "then.a.data.train": "gone.jsonl"}, "then.a: gone.jsonl: no such file"),
        ({"then.a.stpes": 1}, "unknown config key then.a.stpes"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(project, keys, message):
    write_jsonl("chats.jsonl", [CHATS[0], {"messages": CHATS[0]["messages"][:1]}])
    write_jsonl("good.jsonl", CHATS)
    project.plain()
    assert message in run("train", PLAIN, "--workdir=w", *flags(keys)).error
    assert not pathlib.Path("w").exists()
