"""`grpo:trl` and its variations against the real GRPOTrainer, on the batch that it sampled."""

import jax
import numpy as np
import pytest

import mimo_jax
from mimo_jax.checkpoint import huggingface
from mimo_jax.data.packing import pack
from mimo_jax.losses.policy import policy_examples
from mimo_jax.mesh import make_mesh
from mimo_jax.rl.types import Context, Sample, Segment, Sequence
from mimo_jax.sampling.state import Weights
from mimo_jax.training.config_plugins import load_plugins
from mimo_jax.training.programs import Programs

pytestmark = pytest.mark.oracle

REWARDS = np.array([[1, 0, 0.5, 0], [2, 2, 2, 2], [0, 3, 1, 1]])
# TRL's keys, and ours.
CASES = {
    "defaults": ({}, {}),
    "dual, KL and entropy": (
        {"epsilon_high": 0.28, "delta": 1.5, "beta": 0.3, "entropy_coef": 0.1, "scale_rewards": "none"},
        {
            "ppo.high": 0.28,
            "ppo.dual": 1.5,
            "kl_weight": 0.3,
            "entropy_bonus": 0.1,
            "advantage": "group_centered",
        },
    ),
    "gspo": (
        {"importance_sampling_level": "sequence", "loss_type": "grpo"},
        {"loss": "gspo", "aggregation": "sequence_mean"},
    ),
    "cispo": ({"loss_type": "cispo", "epsilon_high": 1.3}, {"loss": "cispo", "ppo.low": 1, "ppo.high": 0.3}),
}


def trainer_of(folder, options):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate("_.Q123")}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", eos_token=".")
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=6, initializer_range=0.3, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    sizes = {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 6}
    options = trl.GRPOConfig(
        str(folder / "out"), use_cpu=True, bf16=False, report_to="none", **sizes, **options
    )
    rows = [{"prompt": prompt} for prompt in ("Q 1", "Q 2 3 1", "Q") for _ in range(4)]

    def reward(**_):
        return REWARDS.ravel().tolist()

    data = datasets.Dataset.from_list(rows)
    return trl.GRPOTrainer(str(folder), reward, options, train_dataset=data, processing_class=tokenizer), rows


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_are_trls(case, trl, tmp_path):
    import torch

    trainer, rows = trainer_of(tmp_path / "model", CASES[case][0])
    model, trainer.current_gradient_accumulation_steps = trainer.model.train(), 1
    inputs = trainer._generate_and_score_completions(rows)
    joined = [torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask")]
    with torch.no_grad():
        logprobs = trainer._get_per_token_logps_and_entropies(
            model, *joined, inputs["completion_ids"].shape[1]
        )[0]
    for name in ("old", "ref"):  # So that ratios leave the bounds.
        inputs[f"{name}_per_token_logps"] = logprobs + 0.5 * torch.randn(logprobs.shape)
    (expected := trainer._compute_loss(model, inputs)).backward()

    config = mimo_jax.load_config(
        "grpo:trl", CASES[case][1] | {"model.dtype": "float32", "micro_batch.tokens": 16}
    )
    plugins, card = load_plugins(config), huggingface.read_card(tmp_path / "model")
    given = {name: np.asarray(x) for name, x in inputs.items()}

    def rollout(at, advantage):
        prompt, kept = given["prompt_ids"][at][given["prompt_mask"][at] > 0], given["completion_mask"][at] > 0
        tokens, old, reference = (
            given[x][at][kept] for x in ("completion_ids", "old_per_token_logps", "ref_per_token_logps")
        )
        context = Context((Segment(np.int32(prompt)), Segment(np.int32(tokens), True, old, None, 0 * tokens)))
        return Sequence((context,), "", advantage=advantage, reference_logprobs=reference)

    weights = plugins["aggregation"](given["completion_mask"].sum(axis=1).reshape(3, 4))
    examples = []
    for group, rewards in enumerate(REWARDS):
        sequences = [rollout(4 * group + at, x) for at, x in enumerate(plugins["advantage"](rewards))]
        examples += policy_examples(Sample(group, None, "", tuple(sequences)), group, weights, 0)
    programs = Programs(config, card.config, (1,), None, make_mesh(), "rl")
    params = huggingface.read_params(tmp_path / "model", card.config)
    fixed = programs.fixed(Weights(params, None))
    grads, stats = programs.trainer.gradient(params, fixed, pack(examples, programs.shape))

    assert stats["micro_batches"] > 1 and stats["clip_ratio/high_mean/sum"] > 0
    assert stats["loss"] == pytest.approx(expected.item(), abs=2e-6)
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(tmp_path / "gradient")
    theirs = huggingface.read_params(tmp_path / "gradient", card.config)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max()), grads, theirs)


def test_the_other_defaults_are_trls(trl):
    theirs, ours = trl.GRPOConfig(use_cpu=True, bf16=False), mimo_jax.load_config("grpo:trl")
    rollout, optimizer = ours.rollout, ours.optimizer
    found = {
        "generation_batch_size": rollout.prompts * rollout.group_size,
        "num_generations": rollout.group_size,
        "max_completion_length": rollout.max_new_tokens,
        "temperature": rollout.temperature,
        "top_p": rollout.top_p,
        "top_k": rollout.top_k,
        "num_iterations": ours.epochs,
        "learning_rate": optimizer.learning_rate,
        "lr_scheduler_type": optimizer.schedule,
        "warmup_steps": optimizer.warmup,
        "adam_beta1": optimizer.b1,
        "adam_beta2": optimizer.b2,
        "adam_epsilon": optimizer.eps,
        "weight_decay": optimizer.weight_decay,
        "max_grad_norm": optimizer.clip,
    }
    assert found == {name: getattr(theirs, name) for name in found}
