import dataclasses

import jax
import numpy as np
import pytest
from support.models import LLAMA, MIMO, QWEN3_5

from mimo_jax.checkpoint.huggingface.config_import import from_hf_config
from mimo_jax.config.files import load_config, read_config
from mimo_jax.model.backbone import init_params
from mimo_jax.model.flops import forward_flops, layer_weights, training_flops, weight_gradient_flops
from mimo_jax.model.parameters import map_parameters


def shipped(name):
    return load_config({"model": {"architecture": read_config(f"models/{name}")}}).model.architecture


def count(config, size):
    shapes = init_params.eval_shape(config.text_only, jax.random.key(0))
    return sum(jax.tree.leaves(map_parameters(size, shapes)))


def active_size(config, parameter, leaf):
    return leaf.size // config.moe.experts * config.moe.top_k if parameter.role == "expert" else leaf.size


@pytest.mark.parametrize(
    ("name", "total", "active", "window_layers", "other_layers"),
    [
        ("flash", 308_778_780_864, 15_445_936_320, 39, 9),
        ("pro", 1_021_248_126_336, 41_894_919_552, 60, 10),
        ("qwen3_0_6b", 596_049_920, 596_049_920, 0, 28),
        ("qwen3_30b_a3b", 30_532_122_624, 3_353_032_704, 0, 48),
        ("qwen3_5_9b", 8_953_803_264, 8_953_803_264, 0, 32),
    ],
)
def test_shipped_models_have_the_published_sizes(name, total, active, window_layers, other_layers):
    config = shipped(name)
    assert count(config, lambda _, leaf: leaf.size) == total
    assert count(config, lambda *both: active_size(config, *both)) == active
    assert sum(kind.startswith("window") for kind in config.layers) == window_layers
    assert len(config.layers) == window_layers + other_layers


@pytest.mark.parametrize("config", [MIMO, QWEN3_5], ids=["mimo", "qwen3_5"])
def test_a_token_meets_every_active_matrix_once(config):
    def size(parameter, leaf):
        return active_size(config, parameter, leaf) * (parameter.role in ("matrix", "expert", "router"))

    assert sum(layer_weights(config, kind) for kind in config.layers) == count(config, size)


def test_a_token_costs_deltanet_the_same_at_any_position():
    config = dataclasses.replace(QWEN3_5, layers=("delta_dense",))
    state = 4 * 8 * 12  # Read by the key and by the query, and written.
    expected = 2 * (layer_weights(config, "delta_dense") + 3 * state)
    assert forward_flops(config, 1, 0) == forward_flops(config, 1000, 0, cached=999) == expected


@pytest.mark.parametrize("seed", range(5))
def test_attention_is_counted_where_the_mask_is_true(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 12, 4)
    cached = rng.integers(0, lengths)
    expected = 7 * MIMO.width * MIMO.vocab_size
    for kind in MIMO.layers:
        heads = MIMO.attention(kind)
        for start, stop in zip(cached, lengths, strict=True):
            distance = np.arange(start, stop)[:, None] - np.arange(stop)
            visible = (distance >= 0) & (distance < (heads.window or stop))
            expected += (stop - start) * layer_weights(MIMO, kind)
            expected += visible.sum() * heads.heads * (heads.qk_dim + heads.v_dim)
    assert forward_flops(MIMO, lengths, 7, cached) == 2 * expected


def test_a_million_tokens_in_32_bits_do_not_overflow():
    lengths = np.full(3, 2**20, np.int32)
    assert forward_flops(LLAMA, lengths, 0) == 3 * forward_flops(LLAMA, [2**20], 0) > 2**40


@pytest.mark.oracle
def test_pytorch_counts_the_same_on_a_dense_model():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    theirs = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, attn_implementation="eager"
    )
    model, length, targets = transformers.LlamaForCausalLM(theirs), 9, 4
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros((1, length), dtype=int), logits_to_keep=targets).logits.sum().backward()
    counted = counter.get_flop_counts()
    rotary = sum(sum(flops.values()) for name, flops in counted.items() if name.endswith("rotary_emb"))

    ours = from_hf_config(theirs.to_dict())
    heads = ours.global_attention
    # Eager attention also computes the scores above the diagonal.
    masked = 2 * length * (length - 1) // 2 * heads.heads * (heads.qk_dim + heads.v_dim)
    assert training_flops(ours, [length], targets) + 3 * 2 * masked == counter.get_total_flops() - rotary

    model.requires_grad_(False).enable_input_require_grads()
    with FlopCounterMode(display=False) as frozen:
        model(torch.zeros((1, length), dtype=int), logits_to_keep=targets).logits.sum().backward()
    assert (
        weight_gradient_flops(ours, length, targets) == counter.get_total_flops() - frozen.get_total_flops()
    )
