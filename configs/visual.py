"""GRPO on copying pictures as SVG, graded by their pixels (report, section 4.2.3).

    mimo-jax train --config=visual --workdir=runs/visual

`generated:html_pages` renders in a browser, and `generated:posters` is open design: see
docs/environments/visual.md.
"""

import ml_collections

import mimo_jax


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("grpo")
    config.env.name = "visual"
    config.data.train = "generated:svg_scenes:train"
    config.data.eval = "generated:svg_scenes:test"
    config.rollout.update(max_prompt_tokens=512, max_new_tokens=384)
    config.eval.limit = 64
    return config
