import jax
import pytest
from support import runs
from support.examples import policy_examples

import mimo_jax
from mimo_jax.data.packing import abstract_batch, pack
from mimo_jax.errors import UserError
from mimo_jax.mesh import make_mesh
from mimo_jax.training.config_plugins import check_device_code, device_code
from mimo_jax.training.programs import Programs


def programs_of(stage, source="nano", **keys):
    config = mimo_jax.load_config(source, {key.replace("__", "."): value for key, value in keys.items()})
    return Programs(
        config, config.model.architecture, (1,), config.draft.model, make_mesh(config.mesh), stage
    )


@pytest.mark.parametrize("stage", ["sft", "draft", "rl"])
def test_rows_suit_the_mesh(stage):
    free = {"micro_batch__tokens": None, "draft__anchors": 301}
    shape = programs_of(stage, mesh__expert=2, mesh__context=2, mesh__tensor=2, **free).shape
    assert (shape.rows, shape.pieces, shape.aligned, shape.share_prefixes) == (8, 4, True, False)
    assert shape.tokens == shape.targets and shape.tokens % 4 == 0 and shape.tokens >= 64 + 12
    shape = programs_of(stage, mesh__tensor=2, **free).shape
    assert (shape.pieces, shape.aligned, shape.share_prefixes, shape.targets % 2) == (2, False, True, 0)
    with pytest.raises(UserError, match=r"micro_batch.tokens=100 .* mesh.context=4; choose a multiple of 8"):
        _ = programs_of(stage, mesh__context=4, micro_batch__tokens=100).shape


def test_the_example_gives_the_shapes_that_real_rollouts_are_packed_into(project):
    programs = programs_of("rl", "tiny.py:recipe")
    samples = mimo_jax.read_rollouts(project.recipe(), 1)
    batch = next(pack(policy_examples(samples, [1] * len(samples)), programs.shape))
    found, expected = (
        jax.tree.map(lambda x: (x.shape, x.dtype), each)
        for each in (batch, abstract_batch(programs.shape, programs.goal.example))
    )
    assert found == expected


def test_a_follower_refuses_a_loss_that_differs_from_the_leaders(project):
    config = mimo_jax.load_config("tiny.py", {"loss": "ideas.py:sevens"})
    check_device_code(config, leaders := device_code(config))
    with open("ideas.py", "a") as file:
        file.write("# An edit.\n")
    with pytest.raises(UserError, match=r"loss: the file of ideas.py:sevens differs"):
        check_device_code(config, leaders)


def test_resuming_may_change_how_the_run_lies_on_the_devices(project):
    keys = ["rollout.mesh.data=1", "memory.check=false", "model.expert_capacity=1", "log.peak_tflops=1"]
    assert "no step left" in runs.train(project.plain(), *(f"--config.{key}" for key in keys)).err


def test_a_source_must_have_the_shapes_of_an_architecture_given_beside_it(project):
    flags = ["train", runs.PLAIN, "--dry_run", f"--config.model.source={project.plain()}"]
    assert runs.run(*flags).status == 0
    error = runs.run(*flags, "--config.model.architecture.ffn_width=64").error
    assert "gate_proj.weight is (32, 32), not (64, 32)" in error and "model.architecture=None" in error
