"""What `plan` takes for the model, and the encoders' phases. CPU devices stand in for the slice."""

import contextlib
import dataclasses
import errno
import os
from unittest import mock

import httpx2
import huggingface_hub.constants
import jax
import pytest
from support import released as xiaomi
from support.media import picture, sound
from support.programs import rl_programs

import mimo_jax
from mimo_jax.chips import chip
from mimo_jax.cli.plan_text import describe_plan
from mimo_jax.data.media.items import items_of
from mimo_jax.data.media.rounds import deal, inputs_of
from mimo_jax.training.planning import media, memory, slices
from mimo_jax.training.planning import plan as planning
from mimo_jax.training.planning.advice import advise
from mimo_jax.training.planning.phases import phases

SMALL = {
    "steps": 1,
    "optimizer.name": "adamw",
    "sft.optimizer.name": "adamw",
    "mesh.fsdp": 2,
    "model.architecture.layers": ("global_dense",),
    "model.architecture.vision.layers": ("columns",),
    "model.architecture.audio.layers": 1,
    "model.architecture.audio.tokenizer.layers": 1,
    "model.architecture.audio.tokenizer.codebooks": (32, 16),
}


def omni(**changes):
    return mimo_jax.load_config("omni", SMALL | changes)


@pytest.fixture
def plan_on_cpus(monkeypatch):
    monkeypatch.setattr(slices, "offline_libtpu", contextlib.nullcontext)
    monkeypatch.setattr(planning, "chip", lambda kind: chip("TPU v5 lite"))

    def plan(config, devices, only=None):
        monkeypatch.setattr(slices, "slice_devices", lambda topology: jax.devices()[:devices])
        return mimo_jax.plan(config, "v5e:2x2", only)

    return plan


def test_flashs_encoders_are_counted_apart_and_take_memory(plan_on_cpus):
    config = mimo_jax.load_config("flash", {"mesh.fsdp": 1, "mesh.expert": 1})
    found = plan_on_cpus(config, 1, "train")
    own = {"vision": 728_594_432, "audio": 261_127_168, "audio_tokenizer": 312_514_560}
    assert (found["parameters"], found["encoder_parameters"]) == (308_778_780_864, own)
    assert found["largest_item_tokens"] == {"vision": 8192, "audio": 375}
    assert found["unread_source"] is None
    update = {kind: gib * 2**30 for kind, gib in found["memory_gib"]["apply"].items()}
    assert update["masters"] + update["compute_weights"] == 4 * (found["parameters"] + sum(own.values()))
    assert update["compute_weights"] == 4 * own["audio_tokenizer"]  # It is frozen, and so is held only once.
    assert "vision: 728,594,432 more, for items of up to 8,192 tokens" in describe_plan(found)


@pytest.mark.slow
def test_the_encoders_programs_are_compiled_and_do_not_count_towards_a_step_of_text(plan_on_cpus):
    found = plan_on_cpus(omni(), 2)
    own = {f"{verb}_{name}" for verb in ("encode", "embed", "accumulate") for name in ("vision", "audio")}
    assert found["fits"] and all(found["memory_gib"][name]["temporaries"] > 0 for name in own)
    assert {name for name, x in found["collectives"]["by_program"].items() if not x["runs"]} == own
    assert not own & found["roofline_estimate"]["by_program"].keys()
    assert "embed_vision compiled" in describe_plan(found)


def test_the_largest_inputs_are_those_that_the_largest_items_are_dealt_into():
    programs = rl_programs(
        omni(**{"micro_batch.tokens": 2048, "model.architecture.vision.max_pixels": 256**2})
    )
    assert media.largest_items(programs) == {"vision": 1024, "audio": 375}
    for name, largest in {"vision": picture(300, 300), "audio": sound(61)}.items():
        dealt, *_ = deal(items_of(largest, programs.shape.encoders), 2)
        real, planned = (
            inputs_of(dealt, programs.shape.encoders),
            media.largest_inputs(programs, name, programs.mesh),
        )
        assert jax.tree.all(
            jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), real, planned)
        )


@pytest.mark.parametrize(
    ("changes", "learnt"), [({}, True), ({"freeze_encoders": True}, False), ({"model.lora.rank": 2}, False)]
)
def test_only_encoders_that_learn_have_a_backward_phase(changes, learnt):
    programs = rl_programs(omni(**changes))
    step, text = (
        {usage.name: usage.bytes for usage in memory.measure(phases(programs, "train", each), 0)}
        for each in (True, False)
    )
    backward = {"accumulate_vision", "accumulate_audio"} if learnt else set()
    assert step.keys() - text.keys() == {"embed_vision", "embed_audio", *backward}
    assert step["accumulate"]["batch"] > text["accumulate"]["batch"]
    assert "vision.max_pixels" in advise(programs, "embed_vision", {"temporaries": 1})[0]


def test_a_source_beside_an_architecture_brings_its_drafter(tmp_path):
    xiaomi.write_release(folder := tmp_path / "release", "v2.6-flash")
    config = mimo_jax.load_config("flash", {"model.source": str(folder)})
    source = planning.read_source(config)
    with pytest.raises(mimo_jax.UserError, match=r"is not of model\.architecture"):
        planning.model_in_rl(config, source)
    options = dataclasses.replace(config.model, architecture=source.card.config)
    model, _, drafter = planning.model_in_rl(dataclasses.replace(config, model=options), source)
    assert (model, drafter) == (source.card.config, source.drafter) and drafter.kind == "dflash"


def test_a_source_that_was_read_is_not_called_unread(plan_on_cpus, tmp_path, monkeypatch):
    full = dataclasses.replace(chip("TPU v5 lite"), memory=0, reserved=0)  # So that nothing is compiled.
    monkeypatch.setattr(planning, "chip", lambda kind: full)
    xiaomi.write_release(folder := tmp_path / "release", "v2.6-flash")
    config = mimo_jax.load_config("grpo", {"model.source": str(folder)})
    assert plan_on_cpus(config, 1, "train")["unread_source"] is None


def test_an_architecture_stands_in_when_the_hub_is_out_of_reach(plan_on_cpus, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    changes = {"mesh.fsdp": 1, "mesh.expert": 1, "model.source": "runs/main"}
    found = plan_on_cpus(config := mimo_jax.load_config("flash", changes), 1, "train")
    assert (found["unread_source"], found["parameters"]) == ("runs/main", 308_778_780_864)
    assert "runs/main was not read" in describe_plan(found)

    (tmp_path / "runs").mkdir()  # Now it is more likely a mistyped path.
    for refused in config, mimo_jax.load_config("grpo"):
        with pytest.raises(mimo_jax.UserError, match="no such folder"):
            planning.read_source(refused)


def test_a_proxy_that_refuses_leaves_the_hub_out_of_reach(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=httpx2.ProxyError("503")))
    assert planning.read_source(mimo_jax.load_config("distill_9b")) is None


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "cannot write .* free some space"),
        (RuntimeError(f"IO Error: {os.strerror(errno.ENOSPC)}"), "cannot write .* free some space"),
        (OSError(errno.EROFS, os.strerror(errno.EROFS), "refs"), "cannot write refs: .* its permissions"),
        (huggingface_hub.errors.HFValidationError(), "no such model"),
        (huggingface_hub.errors.RevisionNotFoundError("no branch", response=mock.MagicMock()), "no branch"),
        (ValueError("not JSON"), "not JSON"),
    ],
)
def test_no_other_failure_of_a_download_is_planned_around(error, message, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(mimo_jax.UserError, match=message):
        planning.read_source(mimo_jax.load_config("distill_9b"))


def test_the_model_is_as_mid_training_leaves_it():
    stage = {"steps": 1, "length": 65_536, "rope_theta": 5e6, "mtp_weight": 0.1, "text": "unread.txt"}
    changes = {f"midtrain.{key}": value for key, value in stage.items()} | {
        "draft.steps": 0,
        "model.alphabet": "",
    }
    model, _, drafter = planning.model_in_rl(mimo_jax.load_config("nano", changes), None)
    assert (model.max_positions, model.global_attention.rope_theta, drafter.kind) == (65_536, 5e6, "mtp")
