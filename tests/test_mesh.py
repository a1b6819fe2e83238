import jax
import numpy as np
import pytest

from mimo_jax import mesh as mesh_lib
from mimo_jax.errors import UserError
from mimo_jax.mesh import MeshConfig, SamplerMeshConfig, make_mesh, sampler_mesh


@pytest.mark.parametrize(
    ("config", "data", "fsdp"),
    [
        (None, 1, 1),
        (MeshConfig(data=2, fsdp=4), 2, 4),
        (MeshConfig(data=-1, fsdp=2), 4, 2),
        (MeshConfig(fsdp=-1), 1, 8),
        (MeshConfig(data=2, fsdp=2), 2, 2),
    ],
)
@pytest.mark.cpu
def test_a_mesh_has_all_five_axes_and_takes_the_first_devices(config, data, fsdp):
    mesh = make_mesh(config)
    assert dict(mesh.shape) == {"data": data, "fsdp": fsdp, "expert": 1, "context": 1, "tensor": 1}
    assert set(mesh.axis_types) == {jax.sharding.AxisType.Auto}
    assert set(mesh.devices.flat) == set(jax.devices()[: data * fsdp])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"data": 3}, "mesh.data=3 does not divide the 8"),
        ({"data": 4, "fsdp": 4}, "mesh.data=4 × mesh.fsdp=4 does not divide the 8"),
        ({"data": -1, "fsdp": 16}, "mesh.fsdp=16 does not divide the 8"),
        ({"fsdp": 0}, "fsdp must be at least 1"),
        ({"data": -2}, "data must be at least 1"),
        ({"data": -1, "fsdp": -1}, "cannot both be -1"),
        ({"expert": -1, "tensor": -1}, "expert and tensor cannot both be -1"),
    ],
)
def test_a_mesh_that_cannot_be_built_names_its_keys(sizes, message):
    with pytest.raises(UserError, match=message):
        make_mesh(MeshConfig(**sizes))


@pytest.mark.parametrize(("logical", "pieces"), [("batch", 8), ("embed", 4), ("vocab", 1)])
def test_logical_axes_are_split_into_as_many_pieces_as_shards_says(logical, pieces):
    mesh = make_mesh(MeshConfig(data=2, fsdp=4))
    array = jax.device_put(np.zeros((3, 16, 5)), mesh_lib.sharding(mesh, None, logical))
    assert mesh_lib.shards(mesh, logical) == pieces
    assert {shard.data.shape for shard in array.addressable_shards} == {(3, 16 // pieces, 5)}


def test_the_samplers_mesh_is_the_trainers_or_another_layout_of_the_same_devices():
    trainer = make_mesh(MeshConfig(fsdp=2, context=2))
    assert sampler_mesh(SamplerMeshConfig(), trainer) == trainer
    own = sampler_mesh(SamplerMeshConfig(data=-1, tensor=2), trainer)
    assert dict(own.shape) == {"data": 2, "fsdp": 1, "expert": 1, "context": 1, "tensor": 2}
    assert list(own.devices.flat) == list(trainer.devices.flat)
    with pytest.raises(UserError, match=r"rollout\.mesh has 2 device"):
        sampler_mesh(SamplerMeshConfig(expert=2), trainer)
    with pytest.raises(UserError, match=r"rollout\.mesh\.expert=8 does not divide the 4"):
        sampler_mesh(SamplerMeshConfig(expert=8), trainer)


@pytest.mark.cpu
def test_the_devices_are_described():
    assert mesh_lib.describe_devices() == f"8 × cpu (cpu), JAX {jax.__version__}"
