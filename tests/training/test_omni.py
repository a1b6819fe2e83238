"""Runs with media, from the audio tokenizer's stage to RL."""

import dataclasses
import json
import pathlib

import jax
import numpy as np
import pytest
from support.media import OMNI, audio_part, image_part, noise, omni_card, png, wav
from support.runs import assert_same_run, rewound, run, train, write_jsonl

import mimo_jax
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.data.documents import row_pieces
from mimo_jax.data.generated import generate_rows
from mimo_jax.data.inputs import read_inputs
from mimo_jax.data.media.generated import mp4
from mimo_jax.data.media.items import Encoders, items_of
from mimo_jax.data.media.rounds import Run, rounds_of
from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import task_from_row
from mimo_jax.mesh import make_mesh
from mimo_jax.model.parameters import ENCODERS
from mimo_jax.rl.media import Inset, Media
from mimo_jax.stages.feed import Models
from mimo_jax.stages.pretraining import Omni
from mimo_jax.training.models import check_teachers_media
from mimo_jax.training.setup import prepare

ARCHITECTURE = dataclasses.asdict(dataclasses.replace(OMNI, vocab_size=288, layers=("global_dense",)))
# test_media_step.py has the encoders with every kind of layer.
ARCHITECTURE["vision"]["layers"], ARCHITECTURE["audio"]["layers"] = ("columns",), 1
CONFIG = f"""
import mimo_jax

def lengths(completions, **_):
    return [len(completion[-1]["content"].encode()) for completion in completions]

def get_config():
    config = mimo_jax.default_config()
    config.model.update(architecture={ARCHITECTURE!r}, dtype="float32")
    config.audio_tokenizer.update(steps=300, sounds=("sounds",), batch=4, length=32)
    config.omni.update(steps=2, text=("rows/documents.jsonl",), batch=4, length=48, mtp_weight=0)
    config.data.train, config.reward, config.steps = "rows/tasks.jsonl", "omni.py:lengths", 2
    config.rollout.update(prompts=3, group_size=4, max_new_tokens=6)
    for section in (config.audio_tokenizer, config.omni, config):
        section.optimizer.update(name="adamw", learning_rate=1e-2, warmup=0, b1=0.9, weight_decay=0)
    config.omni.optimizer.weight_decay = 0.1  # It would move a tokenizer that was not frozen.
    config.micro_batch.tokens = 64
    config.checkpoint.update(every=0, keep=9)
    return config
"""
OMNI_FLAG = "--config=omni.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("omni"))
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        for name in ("sounds", "rows"):
            pathlib.Path(name).mkdir()
        for seed in range(20):
            pathlib.Path(f"sounds/{seed}.wav").write_bytes(wav(0.4, seed))
        pathlib.Path("rows/a.png").write_bytes(png(noise(8, 12)))
        pathlib.Path("rows/a.mp4").write_bytes(mp4([noise(8, 8, seed) for seed in range(4)]))
        pathlib.Path("omni.py").write_text(CONFIG)
        spoken = [{"type": "text", "text": "Hear "}, audio_part(wav(0.5)), {"type": "text", "text": " so."}]
        write_jsonl("rows/documents.jsonl", [{"image": "a.png", "text": "A picture."}, {"text": spoken}] * 8)
        both = [{"role": "user", "content": [image_part(png(noise(4, 8))), audio_part(wav(0.3))]}]
        write_jsonl(
            "rows/tasks.jsonl", [{"question": "?", "video": "a.mp4"}, {"prompt": both}, {"question": "?"}]
        )
        yield folder


@pytest.fixture(scope="module")
def workdir(folder):
    train("run", config=OMNI_FLAG)
    return "run"


def masters(model):
    return jax.device_get(open_model(model).masters(make_mesh()))


@pytest.mark.slow
def test_each_stage_trains_its_own_parts_and_rl_agrees_with_the_sampler(workdir):
    coded, joint, last = (masters(f"{workdir}@{stage}") for stage in ("audio_tokenizer", "omni", "rl"))

    def changed(a, b):
        return {name for name in a if not jax.tree.all(jax.tree.map(np.array_equal, a[name], b[name]))}

    assert changed(coded, joint) == changed(joint, last) == coded.keys() - {"audio_tokenizer"}
    rows = mimo_jax.read_metrics(workdir)
    before, after = (row for row in rows if "eval/level/1/error" in row)
    errors = [before["eval/level/1/error"], *(after[f"eval/level/{level}/error"] for level in (1, 2, 3))]
    assert (np.diff(errors) < 0).all(), errors
    assert [row["logprob_gap"] < 1e-5 for row in rows if row["stage"] == "rl"] == [True, True]


@pytest.mark.slow
def test_it_resumes_bit_for_bit_and_its_model_samples_and_scores_media(workdir):
    train(again := rewound(workdir, "audio_tokenizer:300"), config=OMNI_FLAG)
    assert_same_run(again, workdir)
    rows = [{"question": "?", "image": png(noise(8, 12, seed))} for seed in (0, 0, 1)]
    first, same, other = (row["logprobs"] for row in mimo_jax.score(workdir, rows))
    assert first == pytest.approx(same, abs=1e-5) and first != pytest.approx(other, abs=1e-4)


@pytest.mark.slow
def test_a_teacher_must_make_the_students_tokens_of_media(workdir):
    keys = {"audio_tokenizer.steps": 0, "omni.steps": 0, "mopd.steps": 1, "model.tokenizer": workdir}
    flags = [f"--config.{key}={value}" for key, value in (keys | {"teacher.model": workdir}).items()]
    assert run("train", OMNI_FLAG, "--dry_run", *flags).status == 0
    error = run("train", OMNI_FLAG, "--dry_run", *flags, "--config.model.architecture.vision.patch=4").error
    assert "cannot score tasks.jsonl line" in error and "makes other tokens" in error


def test_placeholders_take_no_loss_in_pre_training(folder):
    setup = prepare(mimo_jax.load_config("omni.py"))
    examples = Omni(setup.config).feed(setup).batch(1, Models(None, {}, None, None)).updates[0]._examples
    learnt = setup.tokenizer.spell(np.concatenate([example.values["targets"] for example in examples]))
    assert "picture" in learnt and "_end|>" in learnt and "_pad|>" not in learnt
    for example in examples:
        marked = {at for inset in example.media for at in range(inset.start, inset.stop)}
        spelt = [setup.tokenizer.spell([token]) for token in example.tokens]
        assert [("_pad|>" in text) for text in spelt] == [at in marked for at in range(len(spelt))]


def test_freezing_spares_the_encoders_from_mid_training_on(folder):
    config = mimo_jax.load_config("omni.py", {"freeze_encoders": True})
    stages = ("audio_tokenizer", "pretrain", "omni", "midtrain", "rl")
    found = [config.stage(stage).frozen_encoders for stage in stages]
    assert found == [(), ENCODERS, ("audio_tokenizer",), ENCODERS, ENCODERS]


def test_a_teacher_that_samples_video_otherwise_is_refused():
    video = Media("video", "", 8, 8, 8.0, origin="a.mp4")
    (item, *_) = items_of(video, Encoders.of(OMNI))
    shown_by_a_tool = [Run(0, Inset(0, item), 0, item.tokens)]
    for fps in (0.5, 2):
        teacher = omni_card(dataclasses.replace(OMNI, vision=dataclasses.replace(OMNI.vision, fps=fps)))
        with pytest.raises(mimo_jax.UserError, match="makes other tokens"):
            check_teachers_media("t", teacher, omni_card(), [video])
        with pytest.raises(mimo_jax.UserError, match="makes other tokens"):
            rounds_of(shown_by_a_tool, (1, 8), Encoders.of(teacher.config), 1)
    with pytest.raises(mimo_jax.UserError, match="no encoder"):
        rounds_of(shown_by_a_tool, (1, 8), Encoders(), 1)


def test_a_column_of_media_can_be_named_or_passed_over():
    row = Row({"question": "?", "img": png(noise(4, 4)), "video": "https://example.com/v"}, "row 1")
    with pytest.raises(mimo_jax.UserError, match=r"data\.columns\.video=none"):
        task_from_row(row)
    assert [m.kind for m in task_from_row(row, columns={"video": "none", "image": "img"}).media] == ["image"]
    with pytest.raises(mimo_jax.UserError, match="did you mean 'img'"):
        task_from_row(row, columns={"image": "imgs"})
    with pytest.raises(mimo_jax.UserError, match="have no place for"):
        read_inputs([{"tokens": [1], "image": png(noise(4, 4))}], None, 9, 9)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (piece,) = row_pieces(Row({"caption": "c", "messages": chat}, ""), None)
    assert piece.content.learnt == (1,)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"audio_tokenizer.sounds": "()"}, "audio_tokenizer.sounds is not set"),
        ({"model.architecture.audio.tokenizer.decoder_width": 0}, "has a decoder_width"),
        ({"pretrain.steps": 1, "pretrain.text": "rows/documents.jsonl"}, "give those as omni.text"),
        (
            {"model.architecture.vision": None},
            "tasks.jsonl line 1: it has video, and this model has no encoder",
        ),
        ({"rollout.max_prompt_tokens": 20}, "tasks.jsonl line 1: the prompt has"),
        ({"model.architecture.vision.width": 18, "mesh.fsdp": 4}, "vision encoder's width of 18"),
    ],
)
def test_mistakes_are_named(folder, keys, message):
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    assert message in run("train", OMNI_FLAG, "--dry_run", *flags).error


@pytest.mark.parametrize("variant", ["digits", "flashes"])
def test_generated_media_are_the_same_every_time_and_the_splits_share_none(variant):
    def files(split):
        return [
            json.dumps(row.values, default=bytes.hex) for row in generate_rows(f"generated:{variant}", split)
        ]

    test = files("test")
    assert test == files("test") and len({*test}) == 256 and not {*test} & {*files("train")}
