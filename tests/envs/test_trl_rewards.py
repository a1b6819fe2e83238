"""Rewards against a step of the real GRPOTrainer, on a tiny random model."""

import math

import pytest

from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import task_from_row
from mimo_jax.envs import Rollout, load_reward

pytestmark = pytest.mark.oracle


def train_one_step(trl, folder, rows, functions, weights):
    import datasets
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate("_.Q123")}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", eos_token=".")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=6, **sizes))
    config = trl.GRPOConfig(
        output_dir=str(folder),
        max_steps=1,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=6,
        reward_weights=weights,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(model, functions, config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    return trainer.state.log_history[0], tokenizer


@pytest.mark.parametrize("prompt", ["Q", [{"role": "user", "content": "Q"}]])
def test_arguments_and_sum_equal_the_trainers(trl, tmp_path, prompt):
    calls = []

    def spy(**kwargs):
        state = kwargs["trainer_state"]
        calls.append(kwargs | {"trainer_state": (state.global_step, state.max_steps)})
        return [None if level else 1.0 for level in kwargs["level"]]

    def sparse(completion_ids, **kwargs):
        return [None if index % 2 else len(ids) for index, ids in enumerate(completion_ids)]

    rows = [{"prompt": prompt, "completion": "1", "level": n, "info": {"tags": [n]}} for n in range(2)]
    logs, tokenizer = train_one_step(trl, tmp_path, rows, [spy, sparse], [2.0, 0.25])
    rollouts = [
        Rollout(task_from_row(Row(rows[level], "row")), tokenizer.decode(ids, skip_special_tokens=True), ids)
        for level, ids in zip(calls[0]["level"], calls[0]["completion_ids"], strict=True)
    ]
    scores = load_reward([(spy, 2.0), (sparse, 0.25)]).score(rollouts, step=0, max_steps=1)

    theirs, ours = ({key: callable(value) or value for key, value in call.items()} for call in calls)
    assert ours == theirs
    rewards = [score.reward for score in scores if score.reward is not None]
    assert len(rewards) == 6
    assert math.fsum(rewards) / 6 == pytest.approx(logs["reward"])


def test_trls_own_rewards_run_unchanged(trl):
    import torch
    from trl import rewards

    task = task_from_row(Row({"problem": "Q", "solution": r"$\frac{1}{2}$"}, "row"))
    right = Rollout(task, r"<think>So.</think> \boxed{0.5}", [1, 1, 1, 1, 1])
    wrong = Rollout(task, r"\boxed{2}", [1, 2])
    reward = load_reward(
        [
            "trl.rewards:accuracy_reward,trl.rewards:reasoning_accuracy_reward,trl.rewards:think_format_reward",
            rewards.get_cosine_scaled_reward(max_len=5),
            rewards.get_repetition_penalty_reward(ngram_size=2),
            rewards.get_soft_overlong_punishment(max_completion_len=6, soft_punish_cache=2),
            lambda completions: torch.tensor([3.0, 4.0], requires_grad=True),
        ]
    )
    reward.check([task])
    first, second = reward.score([right, wrong], step=0, max_steps=1)
    assert list(first.scores.values()) == pytest.approx([1, 1, 1, 0.5, -0.75, -0.5, 3])
    assert second.scores["accuracy_reward"] == second.scores["think_format_reward"] == 0
