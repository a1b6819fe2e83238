import json

import pytest
from etils import epath
from support.workdirs import make_workdir

from mimo_jax.config.root import Config
from mimo_jax.config.stored import changed_keys
from mimo_jax.errors import UserError
from mimo_jax.rollout.config import DataConfig, SourceConfig
from mimo_jax.sections import to_json
from mimo_jax.stages.sft import SftConfig
from mimo_jax.training import resume


def test_a_key_that_is_newer_than_the_run_counts_as_its_default():
    stored = to_json(config := Config(sources={"a": SourceConfig()}))
    del stored["grading"]["method"], stored["sources"]["a"]["grading"]["method"]
    assert not changed_keys(stored, config)
    added = Config(sources={"a": SourceConfig(), "b": SourceConfig()})
    assert changed_keys(stored, added)["sources.b.share"] == (None, 1.0)
    assert "sources.b.reward" not in changed_keys(stored, added)  # It is inherited.


@pytest.mark.parametrize(
    ("steps", "place", "pass_rate", "unevaluated", "ended"),
    [
        (4, "rl/4", None, False, True),
        (4, "rl/4", None, True, False),
        (4, "rl/3", 0.9, False, False),
        (4, "sft/9", None, False, False),
        (0, "sft/2", 0.5, False, True),
        (0, "sft/2", 0.4, False, False),
    ],
)
def test_a_run_has_ended_with_its_last_stage_and_evaluation(
    tmp_path, steps, place, pass_rate, unevaluated, ended
):
    keys = {"data": DataConfig(eval="test.csv"), "sft": SftConfig(steps=9, eval_every=2, until_pass_rate=0.5)}
    config = Config(steps=steps, **keys)
    folder = epath.Path(make_workdir(tmp_path, config=to_json(config)))
    assert not resume.has_ended(folder, config)
    (folder / "checkpoints" / place).mkdir(parents=True)
    state = {
        "format_version": 1,
        "items": {},
        "progress": {"pass_rate": pass_rate, "unevaluated": unevaluated},
    }
    (folder / "checkpoints" / place / "state.json").write_text(json.dumps(state))
    assert resume.has_ended(folder, config) == ended
    with pytest.raises(UserError, match="seed changed"):
        resume.has_ended(folder, Config(steps=steps, seed=1, **keys))
