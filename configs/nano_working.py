"""`nano` on a task whose right answers differ in length, for what acts on length and quality.

    mimo-jax train --config=nano_working --workdir=runs/working

The task is to sort six to ten digits. SFT's answers show none to three passes of a merge sort, each as often,
before "=" and the result. Only the result is rewarded.
"""

import ml_collections

import mimo_jax


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("nano")
    config.model.update(alphabet="123456789 =", mxfp4=False)
    config.data.update(train="generated:working:train", eval="generated:working:test")
    config.reward = "number"
    config.micro_batch.update(rows=2, tokens=256)
    config.sft.update(steps=1000, eval_every=10, until_pass_rate=0.3)
    config.draft.steps = 0
    config.rollout.update(prompts=8, max_prompt_tokens=16, max_new_tokens=48)
    config.steps = 60
    return config
