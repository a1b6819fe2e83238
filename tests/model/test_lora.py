import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from support.models import MIMO, random_params, randomized

from mimo_jax.checkpoint import huggingface
from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.errors import UserError
from mimo_jax.losses.logprobs import token_logprobs
from mimo_jax.losses.supervised import SupervisedLoss, supervised_examples
from mimo_jax.losses.targets import AdaptedLoss
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model import grouped, lora
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, publish
from mimo_jax.rl.types import Context, Segment

MODEL = dataclasses.replace(MIMO, layers=("global_dense", "window_moe"))


@functools.partial(jax.jit, static_argnames="targets")
def adapter_of(**options):
    return lora.init_adapter(lora.LoraConfig(rank=2, **options), MODEL, jax.random.key(0))


def test_it_starts_as_the_model_and_adapts_only_its_targets():
    params = random_params(MODEL)
    jax.tree.map(np.testing.assert_array_equal, lora.merged(params, adapter_of(), 4.0), params)
    paths = {"/".join(path[1:-1]) for path in flatten_dict(adapter_of.eval_shape(targets=("experts", "ffn")))}
    names = ("gate", "up", "down")
    assert paths == {
        p for n in names for p in (f"global_dense/ffn/{n}/kernel", f"window_moe/ffn/experts/{n}")
    }
    with pytest.raises(UserError, match="the model has none"):
        adapter_of(targets=())


# No count of tokens equals a side of a matrix here, so a product's shape tells whether it is a weight's.
ODD = ModelConfig(
    vocab_size=43,
    width=40,
    ffn_width=56,
    layers=("global_dense", "global_moe") * 2,  # Two rounds, so that the loops over layers are nested.
    global_attention=AttentionConfig(2, 2, 22, 22, 22),
    moe=MoEConfig(experts=2, top_k=2, width=72),  # No rounding can change the experts chosen.
)
SIDES = {44, 56, 72, 22, 28, 36, 43, 64}  # Whole and halved; and the vocabulary, whole and as a chunk.
TOKENS = np.random.default_rng(0).integers(ODD.vocab_size, size=(4, 10), dtype=np.int32)
CASES = {
    "xla": ("float32", "xla", {}, ("attention", "ffn", "experts")),
    "native": ("bfloat16", "auto", {}, ("attention", "ffn", "experts")),
    "mesh": ("float32", "xla", {"fsdp": 2, "expert": 2, "tensor": 2}, ("attention", "ffn", "experts")),
    "pallas": ("float32", "interpret", {}, ("experts",)),
}


published = jax.jit(lora.published, static_argnums=(2, 3, 4))


def batch_for(execution):
    examples = supervised_examples([Context((Segment(row[:2]), Segment(row[2:], True))) for row in TOKENS])
    (batch,) = pack(examples, BatchShape(4, 12, 12, ODD.vocab_size, False, execution.shards("targets")))
    return batch


def weight_sized_products(compiled):
    shapes = re.findall(r"= \w+\[(?:\d+,)*(\d+),(\d+)\]\S* (?:dot|custom-call)\(", compiled.as_text())
    return {pair for pair in shapes if any({*map(int, pair)} == {ODD.width, side} for side in SIDES)}


@functools.cache
def through_the_sum():
    """The base, an adapter, its gradient by way of the full matrices', and the program that made that."""
    shapes = jax.eval_shape(lambda: lora.init_adapter(lora.LoraConfig(rank=3), ODD, jax.random.key(0)))
    params, adapter = jax.tree.map(lambda x: x / 2, (random_params(ODD), randomized(shapes)))
    loss, batch = SupervisedLoss(Backbone(ODD)), batch_for(Execution())
    gradient = jax.grad(
        lambda adapter, params, batch: loss(lora.merged(params, adapter, 3.0), None, batch)[0]
    )
    compiled = jax.jit(gradient).lower(adapter, params, batch).compile()
    return params, adapter, flatten_dict(jax.device_get(compiled(adapter, params, batch))), compiled


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_the_sum_and_no_product_has_a_frozen_matrixs_shape(case, monkeypatch):
    monkeypatch.setattr(grouped, "_COPIED_WEIGHTS", 1)  # XLA's path then loops over the tiles, as at scale.
    dtype, kernels, sizes, targets = CASES[case]
    params, adapter, expected, plain = through_the_sum()
    assert weight_sized_products(plain)
    execution = Execution(make_mesh(MeshConfig(**sizes)), kernels)
    weights = published(params, adapter, 3.0, Precision(dtype), execution)
    options = lora.LoraConfig(rank=3, targets=targets)
    trained = flatten_dict(jax.eval_shape(lambda: lora.init_adapter(options, ODD, jax.random.key(0))))
    own = unflatten_dict({path: flatten_dict(adapter)[path] for path in trained})
    inputs = own, (weights, None), batch_for(execution)
    loss = AdaptedLoss(SupervisedLoss(Backbone(ODD, execution)), 3.0)
    compiled = jax.jit(jax.grad(loss, has_aux=True)).lower(*inputs).compile()
    assert not weight_sized_products(compiled)
    for path, ours in flatten_dict(jax.device_get(compiled(*inputs)[0])).items():
        error = np.linalg.norm(ours - expected[path]) / np.linalg.norm(expected[path])
        assert error < (1e-5 if dtype == "float32" else 0.1), path


@pytest.mark.parametrize("kernels", ["xla", "interpret"])
def test_the_loss_makes_no_array_for_the_gradient_of_a_frozen_head(kernels):
    def loss(hidden, head):
        return token_logprobs(hidden, head, TOKENS, execution=Execution(kernels=kernels)).sum()

    def writes_rows_of_the_head(*by):
        program = jax.make_jaxpr(jax.grad(loss, by))(np.zeros((4, 10, 40), "f"), np.zeros((43, 40), "f"))
        return bool(re.search(r"f32\[43,40\] = (scatter|dynamic_update_slice)", str(program)))

    assert writes_rows_of_the_head(0, 1) and not writes_rows_of_the_head(0)


def test_publishing_by_layer_rounds_the_sum_to_mxfp4_as_publishing_it_whole_does():
    model, precision = (
        dataclasses.replace(MODEL, layers=("global_dense", *["window_moe"] * 2)),
        Precision("bfloat16", True, 2),
    )
    options, rng = lora.LoraConfig(rank=2, targets=("experts",)), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: lora.init_adapter(options, model, jax.random.key(0)))
    # The factors' product is exact, so the order of its sum cannot change a rounding.
    params, adapter = (
        random_params(model),
        jax.tree.map(lambda x: np.float32(rng.integers(-2, 3, x.shape) / 8), shapes),
    )
    expected = publish(lora.merged(params, adapter, 2.0), precision, Execution())
    np.testing.assert_equal(
        *jax.device_get((published(params, adapter, 2.0, precision, Execution()), expected))
    )


@pytest.mark.oracle
def test_loss_and_gradient_are_pytorchs_with_the_adapter_kept_apart(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=43, initializer_range=0.3, **sizes)
    )
    theirs.save_pretrained(tmp_path)
    config = huggingface.read_card(tmp_path).config
    adapter = randomized(
        jax.eval_shape(lambda: lora.init_adapter(lora.LoraConfig(rank=3), config, jax.random.key(0)))
    )
    leaves = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), adapter)
    for (*_, block, name, _), factors in lora.factors_by_matrix(leaves).items():
        for layer, a, b in zip(theirs.model.layers, factors["lora_a"], factors["lora_b"], strict=True):
            linear = getattr(layer.mlp if block == "ffn" else layer.self_attn, f"{name}_proj")
            linear.register_forward_hook(lambda _, x, y, a=a, b=b: y + 1.5 * (x[0] @ a) @ b)
    tokens = torch.tensor(TOKENS, dtype=torch.long)
    expected = theirs(tokens, labels=torch.where(torch.arange(10) < 2, -100, tokens)).loss
    expected.backward()

    weights = published(huggingface.read_params(tmp_path, config), adapter, 1.5, Precision(), Execution())
    gradient = jax.jit(jax.value_and_grad(AdaptedLoss(SupervisedLoss(Backbone(config)), 1.5), has_aux=True))
    (loss, _), grads = jax.device_get(gradient(adapter, (weights, None), batch_for(Execution())))
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    for ours, leaf in zip(jax.tree.leaves(grads), jax.tree.leaves(leaves), strict=True):
        np.testing.assert_allclose(ours, leaf.grad, atol=1e-4 * np.abs(ours).max())
