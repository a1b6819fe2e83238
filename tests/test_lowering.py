"""The programs that an accelerator runs are lowered. Nothing here compiles them or needs libtpu.

For TPUs they are the programs of `mimo-jax plan`: shipped configs at full size, on their own meshes.
"""

import re

import pytest
from support import mosaic, tpu
from support.kernel_cases import LOSS, MEGABLOX, SPAN, SPLASH, WINDOW
from support.programs import OnGpu, rl_programs, traced_accumulate

from mimo_jax.config.files import load_config
from mimo_jax.model.options import ModelOptions
from mimo_jax.model.parameters import publish
from mimo_jax.sampling.replica import Replica
from mimo_jax.training.planning.media import with_media
from mimo_jax.training.planning.phases import phases

FLASH_SAMPLER = {
    "prefill": {"window_attention_forward_kernel", "paged_attention", "mxfp4_matmul"},
    "fork": set(),
    "decode": {"ring_attention", "paged_attention", "mxfp4_matmul"},
}


def programs_on(topology, name):
    config, devices = load_config(name), tpu.stand_in_devices(topology)
    programs = rl_programs(config, devices, config.draft.model if "flash" in name else None)
    assert programs.mesh.size == len(devices)
    return programs


def kernel_names(phase):
    """Lowers its program. No kernel picks its blocks by the chip, so each must fit all four."""
    kernels = mosaic.kernels(phase.lower())
    for kernel in kernels:
        for chip in tpu.CHIPS:
            mosaic.check_memory(kernel, chip)
    return {kernel.name for kernel in kernels}


@pytest.mark.slow
def test_every_program_of_flash_lowers_to_mosaic():
    programs = programs_on("v5p:4x8x8", "flash")
    seen, heard = with_media(programs).media
    assert seen.inputs.values.shape == (256, 32_768, 1536) and heard.inputs.mel.shape == (256, 8192, 128)
    vision = {"span_attention_forward_kernel"}
    # The audio tokenizer is frozen, so its kernels have no backward pass.
    audio = vision | {"window_attention_forward_kernel", "splash_mha_fwd_segmented_no_residuals"}
    assert {phase.name: kernel_names(phase) for phase in phases(programs, media=True)} == {
        "publish": {"mxfp4_qdq"},
        "for_sampler": set(),
        "encode_vision": vision,
        "encode_audio": audio,
        **FLASH_SAMPLER,
        "embed_vision": vision,
        "embed_audio": audio,
        "accumulate": WINDOW | SPLASH | LOSS | MEGABLOX,
        "accumulate_vision": SPAN,
        "accumulate_audio": SPAN | audio,
        "apply": set(),
    }


def trainers_kernels(programs):
    return kernel_names(next(phase for phase in phases(programs, "train") if phase.name == "accumulate"))


def samplers_kernels(programs):
    return {phase.name: kernel_names(phase) for phase in phases(programs, "decode")}


@pytest.mark.slow
def test_flashs_step_over_a_million_tokens_lowers_to_mosaic():
    assert trainers_kernels(programs_on("tpu7x:4x8x8", "flash:1m")) == WINDOW | SPAN | LOSS | MEGABLOX


@pytest.mark.parametrize("topology", ["v5e:4x4", "v6e:4x4"])
@pytest.mark.slow
def test_flashs_sampler_on_sixteen_chips_lowers_to_mosaic(topology):
    assert samplers_kernels(programs_on(topology, "flash:decode")) == FLASH_SAMPLER


@pytest.mark.slow
def test_the_9b_recipe_lowers_to_mosaic():
    programs = programs_on("v5p:2x4x4", "distill_9b")
    assert trainers_kernels(programs) == SPAN | LOSS
    paged = {"paged_attention"}
    assert samplers_kernels(programs) == {"prefill": paged, "fork": set(), "decode": paged}


def lowered_flash(axes, monkeypatch):
    """The text of each program of a step, for two of Flash's layers."""
    sizes = {f"mesh.{axis}": 1 for axis in ("fsdp", "expert")} | {f"mesh.{axis}": 2 for axis in axes}
    sampler = {"rollout.mesh.expert": 2, "rollout.mesh.tensor": 2, "memory.offload_optimizer": False}
    model = {"layers": ("global_dense", "window_moe"), "vision": None, "audio": None}
    config = load_config(
        "flash", sizes | sampler | {f"model.architecture.{key}": x for key, x in model.items()}
    )
    monkeypatch.setattr(ModelOptions, "execution", lambda options, mesh: OnGpu(mesh, remat=options.remat))
    programs = rl_programs(config, drafter=config.draft.model)
    state = programs.trainer.abstract_state
    traced = {
        "publish": publish.trace(state.masters, config.model.precision, programs.execution),
        "accumulate": traced_accumulate(programs),
        "apply": programs.trainer.apply.trace(state, state.masters),
        **Replica(programs.spec, programs.capacity).trace(programs.published),
    }
    return {name: program.lower(lowering_platforms=("cuda",)).as_text() for name, program in traced.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "axes", [("expert", "context", "tensor"), ("data", "fsdp")], ids=lambda axes: ",".join(axes)
)
def test_flashs_step_and_sampler_lower_for_cuda(axes, monkeypatch):
    texts = lowered_flash(axes, monkeypatch)
    assert not any("tpu_custom_call" in text or "triton" in text for text in texts.values())
    assert all(
        "stablehlo.dot_general" in texts[name] for name in ("accumulate", "apply", "prefill", "decode")
    )
    assert "stablehlo.all_to_all" in texts["decode"]
    assert ("stablehlo.collective_permute" in texts["accumulate"]) == ("context" in axes)


LORA = {"model.lora.rank": 2, "optimizer.name": "adamw", "sft.optimizer.name": "adamw"}


@pytest.mark.cpu  # On a GPU, the tests make that precision the default.
@pytest.mark.parametrize("changes", [{}, LORA], ids=["whole", "lora"])
def test_no_float32_product_lets_an_accelerator_round_its_inputs(changes):
    """A CPU ignores the precision, so no test of values would notice."""
    config = load_config("nano", {"model.dtype": "float32", "model.kernels": "xla", **changes})
    programs = rl_programs(config, drafter=config.draft.model)
    weights, trainer, state = programs.published, programs.trainer, programs.trainer.abstract_state
    arguments = (programs.trained(weights), state.masters, programs.fixed(weights), programs.largest_batch)
    traced = [
        trainer.accumulate.trace(*arguments),
        trainer.apply.trace(state, state.masters),
        *Replica(programs.spec, programs.capacity).trace(weights).values(),
    ]
    text = "".join(each.lower(lowering_platforms=("cuda",)).as_text() for each in traced)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products and not [product for product in products if "HIGHEST" not in product]
