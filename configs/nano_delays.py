"""`nano` on four sources of very different speed, for what acts on scheduling.

    mimo-jax train --config=nano_delays --workdir=runs/delays

All sort digits. Each reward sleeps for a log-normal time, whose median spans 66× over the sources, as the
report's rollouts do (section 6.3).
"""

import ml_collections

import mimo_jax

_MEDIAN_SECONDS = {"fastest": 0.02, "fast": 0.08, "slow": 0.33, "slowest": 1.32}


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("nano")
    config.reward = mimo_jax.default_config().reward
    config.env.name = "mimo_jax.envs.delayed:Delayed"
    for name, seconds in _MEDIAN_SECONDS.items():
        config.sources[name] = {"env": {"options": {"median_seconds": seconds, "sigma": 0.5}}}
    config.agent.update(concurrency=64, graders=64)
    config.sft.update(eval_every=10, until_pass_rate=0.3)
    config.draft.steps = 0
    config.steps = 10
    config.rollout.update(group_size=4, max_prompt_tokens=16, staleness=4)
    config.eval.update(every=0, n=1, limit=32)
    return config
