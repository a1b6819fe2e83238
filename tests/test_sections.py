import pytest

import mimo_jax
from mimo_jax import sections
from mimo_jax.config.root import Config
from mimo_jax.stages.table import STAGES


@pytest.mark.parametrize("name", ["nano", "mixed", "recipe", "omni:digits", "flash"])
def test_a_stored_config_reads_back_as_it_was(name):
    config = mimo_jax.load_config(name)
    stored = sections.as_stored(Config, sections.to_json(config))
    assert sections.to_json(stored) == sections.to_json(config)
    assert stored.model == config.model and stored.stages.keys() == config.stages.keys()


def test_a_stored_config_opens_although_a_users_would_be_refused():
    for values in {"rollout": {"top_k": 1}}, {"rollout": {"top_k": 1, "newer_key": 3}}:
        with pytest.raises(mimo_jax.UserError, match="rollout"):
            sections.checked(Config, values)
        stored = sections.as_stored(Config, values)
        assert (stored.rollout.top_k, stored.rollout.top_p, stored.sft.steps) == (1, 0.97, 0)


@pytest.mark.parametrize("name", STAGES)
def test_each_stage_runs_alone_by_its_own_key(name):
    key = STAGES[name].key("steps")
    config = mimo_jax.load_config({}, {"steps": 0} | {key: 3})
    assert {name: stage.steps for name, stage in config.stages.items()} == {name: 3}
    assert [other for other in STAGES if config.stage(other).claims(key)] == [name]
