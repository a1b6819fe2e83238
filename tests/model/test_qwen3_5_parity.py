"""Qwen3.5 against transformers: the trainer's pass and its gradients, cached decoding, and exports."""

import dataclasses

import jax
import numpy as np
import pytest
from support.models import engine_for, logits

from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint.huggingface.config_import import from_hf_config
from mimo_jax.config.files import load_config
from mimo_jax.model.backbone import Backbone, head_matrix
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.model.parameters import Precision, publish
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.sampling.state import Spec, Weights

pytestmark = pytest.mark.oracle

TEXT = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rms_norm_eps": 1e-2,  # Large enough to matter.
    "rope_parameters": {"rope_theta": 300.0, "mrope_section": [1, 1, 1], "mrope_interleaved": True},
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
TIED = {"tie_word_embeddings": True}
CASES = {
    "multimodal": {"model_type": "qwen3_5", "text_config": TEXT, "vision_config": VISION},
    "multimodal_tied": {"model_type": "qwen3_5", "text_config": TEXT | TIED, "vision_config": VISION} | TIED,
    "text_tied_biased": TEXT
    | TIED
    | {
        "model_type": "qwen3_5_text",
        "attention_bias": True,
        "full_attention_interval": 2,
        "linear_conv_kernel_dim": 3,
        "linear_num_key_heads": 4,
    },
}
TOKENS = np.random.default_rng(0).integers(61, size=(2, 150))  # Several chunks.


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


def loader(transformers, multimodal):
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def random_model(torch, transformers, case):
    """Norms and gates are far from their initial values, and some heads remember the whole row."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CASES[case])
    model = loader(transformers, "multimodal" in case).from_config(config, attn_implementation="eager")
    for name, value in model.state_dict().items():
        if name.endswith("A_log"):
            value.uniform_(-6, 1)
        elif value.ndim == 2:
            value.normal_(std=value.shape[1] ** -0.5)
        else:
            value.normal_(mean=float(name.endswith("linear_attn.norm.weight")), std=0.25)
    return model.eval()


def imported(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")
    card = hf.read_card(folder)
    return card, hf.read_params(folder, card.config)


def reloaded(transformers, folder, multimodal):
    model, report = loader(transformers, multimodal).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def their_logprobs(torch, model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=torch.tensor(tokens)).logits.float().log_softmax(-1).numpy()


def our_logprobs(config, params):
    return np.asarray(jax.nn.log_softmax(logits(config, params, TOKENS)))


def assert_close(actual, expected, tolerance=1e-4):
    difference = np.abs(actual - expected).max()
    print(f"largest difference: {difference:.1e}")
    assert difference < tolerance


@pytest.mark.parametrize("case", CASES)
def test_import_and_export(torch, transformers, tmp_path, case):
    model = random_model(torch, transformers, case)
    expected, (card, params) = their_logprobs(torch, model), imported(model, tmp_path / "theirs")
    assert_close(our_logprobs(card.config, params), expected)

    hf.export(card, params, tmp_path / "same", shard_bytes=100_000)
    same = reloaded(transformers, tmp_path / "same", "multimodal" in case).state_dict()
    assert all(torch.equal(value, same[name]) for name, value in model.state_dict().items())

    hf.export(hf.ModelCard(card.config), params, tmp_path / "bare")
    assert_close(their_logprobs(torch, reloaded(transformers, tmp_path / "bare", False)), expected, 1e-6)


def test_gradients(torch, transformers, tmp_path):
    model = random_model(torch, transformers, "multimodal")
    card, params = imported(model, tmp_path / "weights")
    model(input_ids=torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    for weight in model.parameters():
        weight.data = weight.data if weight.grad is None else weight.grad
    _, expected = imported(model, tmp_path / "gradients")

    def loss(params):
        hidden = Backbone(card.config).apply({"params": params}, TOKENS, Layout.causal(TOKENS.shape)).hidden
        logprobs = jax.nn.log_softmax(hidden[:, :-1] @ head_matrix(params).T)
        return -jax.numpy.take_along_axis(logprobs, TOKENS[:, 1:, None], axis=2).mean()

    grads = jax.jit(jax.grad(loss))(params)
    errors = jax.tree.map(
        lambda ours, theirs: np.abs(ours - theirs).max() / np.abs(theirs).max(), grads, expected
    )
    assert_close(np.array(jax.tree.leaves(errors)), 0)


def test_cached_decoding(torch, transformers, tmp_path):
    """Against transformers' whole pass, and against its own cached steps."""
    model = random_model(torch, transformers, "multimodal")
    card, params = imported(model, tmp_path)
    engine = engine_for(Spec(card.config, Execution()), 2, 150, 80)
    engine.replica.load(Weights(params))
    (group,) = engine.generate([Request(TOKENS[0], Sampling(80), n=2)])
    tokens, ours = np.stack([c.tokens for c in group]), np.stack([c.segments[-1].logprobs for c in group])

    def of_sampled(logprobs):
        return np.take_along_axis(logprobs, tokens[:, 150:, None], axis=2)[..., 0]

    assert_close(ours, of_sampled(their_logprobs(torch, model, tokens)[:, 149:-1]))
    with torch.no_grad():
        steps = model.generate(
            torch.tensor(tokens[:, :150]),
            max_new_tokens=80,
            prefix_allowed_tokens_fn=lambda row, so_far: [tokens[row, len(so_far)]],
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
    assert_close(ours, of_sampled(torch.stack(steps, 1).log_softmax(-1).numpy()))


def test_bfloat16_loses_no_more_than_in_transformers(torch, transformers, tmp_path):
    model = random_model(torch, transformers, "multimodal").bfloat16()
    rounded, (card, params) = their_logprobs(torch, model), imported(model, tmp_path)
    exact = their_logprobs(torch, model.float())
    ours = our_logprobs(card.config, publish(params, Precision("bfloat16"), Execution()))
    print(f"mean differences: {np.abs(ours - exact).mean():.3f} and {np.abs(rounded - exact).mean():.3f}")
    assert 0 < np.abs(ours - exact).mean() < np.abs(rounded - exact).mean()


def test_absent_fields_take_transformers_defaults_which_are_the_9bs_sizes(torch, transformers):
    filled = transformers.AutoConfig.for_model("qwen3_5")
    config = from_hf_config({"model_type": "qwen3_5"})
    assert config == from_hf_config(filled.to_dict()) == from_hf_config(filled.text_config.to_dict())
    attention = dataclasses.replace(config.global_attention, rope_theta=1e7)
    shipped = load_config("distill_9b").model.architecture
    assert shipped == dataclasses.replace(config, global_attention=attention, max_positions=262_144)
    with torch.device("meta"):
        assert (
            transformers.AutoModelForCausalLM.from_config(filled.text_config).num_parameters()
            == 8_953_803_264
        )
