"""The backbone and the checkpoint code together, against transformers, in float32."""

import dataclasses

import jax
import numpy as np
import pytest
from support.chats import chat_ids
from support.models import engine_for

from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint.huggingface.config_import import from_hf_config
from mimo_jax.config.files import load_config
from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.losses.supervised import SupervisedLoss, supervised_examples
from mimo_jax.model.backbone import Backbone, head_matrix, init_params
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.rl.types import Context, Segment
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.sampling.state import Spec, Weights

pytestmark = pytest.mark.oracle

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-2,  # Large enough to matter.
}
MIMO = {
    "model_type": "mimo_v2_flash",
    "num_key_value_heads": 1,
    "head_dim": 24,
    "v_head_dim": 16,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "hidden_size": 36,
    "num_attention_heads": 6,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 11,
}
QWEN3_MOE_CASES = {
    "qwen3_moe": QWEN3_MOE
    | {"num_hidden_layers": 5, "mlp_only_layers": [0, 3], "head_dim": 10, "norm_topk_prob": True},
    "qwen3_moe_unnormalised_windowed_tied_biased": QWEN3_MOE
    | {
        "num_hidden_layers": 6,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 2,  # Unlike the dense Qwen3, it ignores this.
        "tie_word_embeddings": True,
        "attention_bias": True,
    },
}
CASES = {
    **QWEN3_MOE_CASES,
    "mimo": MIMO
    | {
        "num_hidden_layers": 7,
        "layer_types": [FULL, SLIDING, SLIDING, FULL, SLIDING, FULL, SLIDING],
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse", "dense", "sparse", "sparse"],
        "sliding_window_size": 4,
    },
    "mimo_tied_biased_unnormalised": MIMO
    | {
        "sliding_window": 7,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "attention_value_scale": None,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.5,
        "n_group": 2,
        "topk_group": 2,
    },
    "llama_tied": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3_biased": {
        "model_type": "llama",
        "attention_bias": True,
        "head_dim": 16,
        "rope_parameters": LLAMA3_ROPE,
    },
    "qwen2_windowed": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3_tied": {"model_type": "qwen3", "head_dim": 12, "tie_word_embeddings": True, "rope_theta": 1e6},
    "qwen3_windowed_biased": {
        "model_type": "qwen3",
        "head_dim": 12,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 6,
        "layer_types": [SLIDING, FULL, SLIDING],
    },
}
# PyTorch's grouped product refuses uneven widths.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
TOKENS = np.random.default_rng(0).integers(61, size=(2, 40))


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


def our_logprobs(config, params, tokens):
    @jax.jit
    def logprobs(params, tokens):
        out = Backbone(config).apply({"params": params}, tokens, Layout.causal(tokens.shape))
        return jax.nn.log_softmax(out.hidden @ head_matrix(params).T)

    return np.asarray(logprobs(params, tokens))


def their_logprobs(torch, model, tokens):
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.log_softmax(-1).numpy()


def load(transformers, folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", **EAGER, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def random_model(torch, transformers, fields):
    """Norms, sinks, biases and the router's bias all far from their initial values."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**(SIZES | fields))
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER).eval()
    for name, value in model.state_dict().items():
        if "norm" in name:
            value.uniform_(0.5, 1.5)
        else:
            value.normal_(std=2.0 if name.endswith("sinks") else 0.25)
    return model


def assert_close(actual, expected, tolerance=1e-4):
    difference = np.abs(actual - expected).max()
    print(f"largest difference: {difference:.1e}")
    assert difference < tolerance


@pytest.mark.parametrize("case", CASES)
def test_import_and_export(torch, transformers, tmp_path, case):
    model = random_model(torch, transformers, CASES[case])
    expected = their_logprobs(torch, model, TOKENS)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="40KB")

    card = hf.read_card(tmp_path / "theirs")
    params = hf.read_params(tmp_path / "theirs", card.config)
    assert jax.tree.map(np.shape, params) == jax.tree.map(
        np.shape, jax.eval_shape(lambda: init_params(card.config, jax.random.key(0)))
    )
    assert_close(our_logprobs(card.config, params, TOKENS), expected)

    for name, exported in [("imported", card), ("bare", dataclasses.replace(card, hf_config=None))]:
        hf.export(exported, params, tmp_path / name, shard_bytes=50_000)
        reloaded = load(transformers, tmp_path / name)
        assert type(reloaded) is type(model)
        assert_close(their_logprobs(torch, reloaded, TOKENS), expected, 1e-6)


def imported(model, folder):
    model.save_pretrained(folder)
    config = hf.read_card(folder).config
    return config, hf.read_params(folder, config)


def force_routes(torch, model, routes):
    """Has their routers take these experts [B T moe_layers k], with gates from their own softmax."""
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    for router, experts in zip(routers, torch.tensor(routes).flatten(0, 1).unbind(1), strict=True):

        def forced(router, _, output, experts=experts):
            gates = output[0].softmax(-1).gather(-1, experts)
            return output[0], gates / gates.sum(-1, keepdim=True) if router.norm_topk_prob else gates, experts

        router.register_forward_hook(forced)


@pytest.mark.parametrize("replay", [False, True], ids=["own_routes", "replayed_routes"])
@pytest.mark.parametrize("case", QWEN3_MOE_CASES)
def test_the_trainers_loss_and_gradients(torch, transformers, tmp_path, case, replay):
    model = random_model(torch, transformers, CASES[case])
    config, params = imported(model, tmp_path / "weights")
    draws = np.random.default_rng(0).random((*TOKENS.shape, config.moe_layers, config.moe.experts))
    routes = draws.argsort()[..., : config.moe.top_k]
    if replay:
        force_routes(torch, model, routes)
    their_loss = model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss
    their_loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    _, expected = imported(model, tmp_path / "gradients")

    examples = supervised_examples([Context((Segment(x[:1]), Segment(x[1:], True))) for x in TOKENS])
    if replay:
        examples = [dataclasses.replace(examples[i], routes=np.int16(x[:-1])) for i, x in enumerate(routes)]
    (batch,) = pack(examples, BatchShape(1, 96, 96, config.vocab_size, False))
    gradient = jax.jit(jax.value_and_grad(SupervisedLoss(Backbone(config)), has_aux=True))
    (loss, _), grads = jax.device_get(gradient(params, None, batch))
    assert_close(loss, their_loss.item())
    errors = jax.tree.map(
        lambda ours, theirs: np.abs(ours - theirs).max() / np.abs(theirs).max(), grads, expected
    )
    assert_close(np.array(jax.tree.leaves(errors)), 0)


@pytest.mark.parametrize("case", QWEN3_MOE_CASES)
def test_cached_decoding_has_their_logprobs_and_records_their_routes(torch, transformers, tmp_path, case):
    model = random_model(torch, transformers, CASES[case])
    config, params = imported(model, tmp_path)
    engine = engine_for(Spec(config, Execution()), 2, 40, 30)
    engine.replica.load(Weights(params))
    (group,) = engine.generate([Request(TOKENS[0], Sampling(30), n=2)])
    tokens, ours = np.stack([c.tokens for c in group]), np.stack([c.segments[-1].logprobs for c in group])
    with torch.no_grad():
        steps = model.generate(
            torch.tensor(tokens[:, :40]),
            max_new_tokens=30,
            prefix_allowed_tokens_fn=lambda row, so_far: [tokens[row, len(so_far)]],
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        routers = model(torch.tensor(tokens[:, :-1]), output_router_logits=True).router_logits
    theirs = torch.stack(steps, 1).log_softmax(-1).numpy()
    assert_close(ours, np.take_along_axis(theirs, tokens[:, 40:, None], axis=2)[..., 0])
    chosen = torch.stack(routers, 1).topk(config.moe.top_k).indices
    np.testing.assert_array_equal(np.concatenate([c.routes[:-1] for c in group]), chosen)


def test_the_shipped_qwen3_moe_has_the_sizes_that_transformers_gives_its_class(torch, transformers):
    """Their defaults are Qwen3-30B-A3B's, but for these fields of its `config.json`."""
    own = {"num_hidden_layers": 48, "head_dim": 128, "max_position_embeddings": 40_960}
    config = transformers.Qwen3MoeConfig(**own, rope_theta=1e6, norm_topk_prob=True)
    assert load_config("qwen3_moe").model.architecture == from_hf_config(config.to_dict())
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() == 30_532_122_624


@pytest.mark.parametrize("case", ["mimo", "qwen3_moe"])
def test_transformers_in_memory_layout_is_read_too(torch, transformers, tmp_path, case):
    model = random_model(torch, transformers, CASES[case]).bfloat16()
    model.save_pretrained(tmp_path / "split")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert b"gate_up_proj" in (tmp_path / "fused" / "model.safetensors").read_bytes()
    config = hf.read_card(tmp_path / "fused").config
    trees = [hf.read_params(tmp_path / name, config) for name in ("split", "fused")]
    jax.tree.map(np.testing.assert_array_equal, *trees)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_from_scratch_runs_in_transformers(torch, transformers, tmp_path, dtype):
    tokenizer = Tokenizer.characters("0123456789 ")
    attention = AttentionConfig(4, 1, 12, 8, 4, rope_theta=300.0, value_scale=0.8)
    config = ModelConfig(
        vocab_size=tokenizer.vocab_size,
        width=32,
        ffn_width=40,
        layers=("global_dense", "window_moe", "global_moe"),
        global_attention=attention,
        window_attention=dataclasses.replace(attention, kv_heads=2, window=4, sinks=True, rope_theta=50.0),
        moe=MoEConfig(4, 2, 16),
    )
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: leaf + 0.2 * rng.standard_normal(leaf.shape, np.float32),
        init_params(config, jax.random.key(0)),
    )
    hf.export(hf.ModelCard(config, tokenizer, (tokenizer.eos_id,)), params, tmp_path, dtype)
    if dtype == "bfloat16":
        params = hf.read_params(tmp_path, config)

    chat = [{"role": "user", "content": "3 1 4 1 5 9 2 6"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokens = np.array([theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
    assert tokens[0].tolist() == chat_ids(tokenizer, chat)
    model = load(transformers, tmp_path)
    assert model.generation_config.eos_token_id == tokenizer.eos_id
    assert_close(our_logprobs(config, params, tokens), their_logprobs(torch, model, tokens))


def test_smollm2(torch, transformers, tmp_path):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = hf.locate(source)
    card = hf.read_card(folder)
    params = hf.read_params(folder, card.config)
    question = "A baker fills 12 trays with 8 rolls each, and sells all but 5. How many rolls were sold?"
    tokens = np.array([chat_ids(card.tokenizer, [{"role": "user", "content": question}])])
    expected = their_logprobs(torch, load(transformers, source), tokens)
    assert card.stop_tokens == (2,)
    assert_close(our_logprobs(card.config, params, tokens), expected, 1e-3)

    hf.export(card, params, tmp_path, "bfloat16")  # Exact: the published weights are bfloat16.
    assert_close(their_logprobs(torch, load(transformers, tmp_path), tokens), expected, 1e-6)
