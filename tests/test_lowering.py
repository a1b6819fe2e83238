"""The programs that an accelerator runs are lowered, on a mesh of every axis. Nothing here compiles them."""

import re

import pytest
from support.programs import OnGpu, rl_programs, traced_accumulate

from mimo_jax.model.encoders.embedding import encoders_of
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import publish
from mimo_jax.sampling.replica import Replica
from mimo_jax.training.config import ModelOptions
from mimo_jax.training.config_files import load_config
from mimo_jax.training.planning.media import with_media


class OnTpu(Execution):
    platform = "tpu"


def lowered_flash(axes, execution, platform, monkeypatch):
    """The text of each program of a step, for two of Flash's layers."""
    sizes = {f"mesh.{axis}": 1 for axis in ("fsdp", "expert")} | {f"mesh.{axis}": 2 for axis in axes}
    sampler = {"rollout.mesh.expert": 2, "rollout.mesh.tensor": 2, "memory.offload_optimizer": False}
    model = {"layers": ("global_dense", "window_moe"), "vision": None, "audio": None}
    config = load_config(
        "flash", sizes | sampler | {f"model.architecture.{key}": x for key, x in model.items()}
    )
    return lowered(config, config.draft.model, execution, platform, monkeypatch)


def lowered(config, drafter, execution, platform, monkeypatch):
    monkeypatch.setattr(ModelOptions, "execution", lambda options, mesh: execution(mesh, remat=options.remat))
    programs = rl_programs(config, drafter=drafter)
    state = programs.trainer.abstract_state
    traced = {
        "publish": publish.trace(state.masters, config.model.precision, programs.execution),
        "accumulate": traced_accumulate(programs),
        "apply": programs.trainer.apply.trace(state, state.masters),
        **Replica(programs.spec, programs.capacity).trace(programs.published),
    }
    return {name: program.lower(lowering_platforms=(platform,)).as_text() for name, program in traced.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "axes", [("expert", "context", "tensor"), ("data", "fsdp")], ids=lambda axes: ",".join(axes)
)
def test_flashs_step_and_sampler_lower_for_cuda(axes, monkeypatch):
    texts = lowered_flash(axes, OnGpu, "cuda", monkeypatch)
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


def test_flashs_step_and_sampler_lower_to_mosaic(monkeypatch):
    """Pallas checks block shapes and operations here, without libtpu. Only `make tpu` checks memory."""
    texts = lowered_flash(("expert", "context", "tensor"), OnTpu, "tpu", monkeypatch)
    kernels = {name: set(re.findall(r'kernel_name = "(\w+)"', text)) for name, text in texts.items()}
    assert kernels["publish"] == {"mxfp4_qdq"}
    assert kernels["prefill"] == {"window_attention_forward_kernel", "paged_attention", "mxfp4_matmul"}
    assert kernels["decode"] == {"ring_attention", "paged_attention", "mxfp4_matmul"}
    passes = ("forward", "dq", "dkv")
    attention = {f"{kind}_attention_{name}_kernel" for kind in ("window", "span") for name in passes}
    assert kernels["accumulate"] >= attention | {"fused_loss_forward_kernel", "fused_loss_backward_kernel"}


@pytest.mark.slow
def test_flashs_encoders_lower_to_mosaic_at_their_largest_items(monkeypatch):
    monkeypatch.setattr(ModelOptions, "execution", lambda options, mesh: OnTpu(mesh, remat=options.remat))
    config = load_config("flash", {"mesh.fsdp": 2, "mesh.expert": 2, "memory.offload_optimizer": False})
    programs = rl_programs(config)
    batch, weights = with_media(programs), encoders_of(programs.published.backbone)
    (seen, heard), grads = batch.media, programs.masters.backbone
    assert seen.inputs.values.shape == (4, 32_768, 1536) and heard.inputs.mel.shape == (4, 8192, 128)

    def kernels(traced):
        return set(re.findall(r'kernel_name = "(\w+)"', traced.lower(lowering_platforms=("tpu",)).as_text()))

    spans = {f"span_attention_{name}_kernel" for name in ("forward", "dq", "dkv")}
    learn = programs.trainer.accumulate_round.trace
    assert kernels(learn(weights, grads, seen, batch.embedded.values)) == spans
    tokenizers = kernels(learn(weights, grads, heard, batch.embedded.values)) - spans
    assert "window_attention_forward_kernel" in tokenizers and not any("_dq" in name for name in tokenizers)


@pytest.mark.slow
def test_the_9b_recipe_lowers_to_mosaic_at_its_full_size(monkeypatch):
    texts = lowered(load_config("distill_9b", {"mesh.fsdp": 1}), None, OnTpu, "tpu", monkeypatch)
    kernels = {name: set(re.findall(r'kernel_name = "(\w+)"', text)) for name, text in texts.items()}
    assert kernels["prefill"] == kernels["decode"] == {"paged_attention"}
    attention = {f"span_attention_{name}_kernel" for name in ("forward", "dq", "dkv")}
    assert kernels["accumulate"] == attention | {"fused_loss_forward_kernel", "fused_loss_backward_kernel"}
