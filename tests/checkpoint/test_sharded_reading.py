import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from flax import traverse_util

from mimo_jax import mesh
from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint import sources
from mimo_jax.checkpoint.huggingface import bundles, placement, tensor_names
from mimo_jax.checkpoint.huggingface.tensor_files import copy_into, read_entries
from mimo_jax.errors import UserError
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.parameters import parameter_shardings

CONFIG = ModelConfig(
    vocab_size=12,
    width=16,
    ffn_width=24,
    layers=("global_dense", "global_moe", "global_moe"),
    global_attention=AttentionConfig(4, 2, 12, 8, 4),
    moe=MoEConfig(4, 2, 10),
)


@pytest.mark.parametrize(
    "sizes", [{"data": 2, "fsdp": 2, "expert": 2}, {"expert": 2, "context": 2, "tensor": 2}], ids=str
)
@pytest.mark.parametrize("streamed", [False, True])
def test_each_device_gets_its_piece_of_a_folders_weights(tmp_path, monkeypatch, sizes, streamed):
    if streamed:  # As large leaves are: straight into the devices' buffers, some rows at a time.
        monkeypatch.setattr(placement, "_HOST_BYTES", 4000)  # The experts, and the stacked Q and O.
        monkeypatch.setattr(bundles, "_SLAB_ELEMENTS", 64)
    rng, devices = np.random.default_rng(0), mesh.make_mesh(mesh.MeshConfig(**sizes))
    leaves = {t.path: rng.standard_normal(t.leaf_shape, np.float32) for t in tensor_names.tensors(CONFIG)}
    params = traverse_util.unflatten_dict(leaves, sep="/")
    hf.export(hf.ModelCard(CONFIG), params, tmp_path / "model", shard_bytes=10_000)
    found = sources.open_model(tmp_path / "model").masters(devices)
    assert jax.tree.map(lambda x: x.sharding, found) == parameter_shardings(params, devices)
    for array, whole in zip(jax.tree.leaves(found), jax.tree.leaves(params), strict=True):
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index], strict=True)


def test_a_host_reads_each_row_of_its_experts_once_and_no_other():
    tensors, read = [t for t in tensor_names.tensors(CONFIG) if t.path.endswith("experts/up")], []

    def weights(tensor, rows):
        read.append((tensor.index, rows))
        return np.zeros(tensor.shape)[rows]

    halves = [((0, 2), (2, 3), (start, start + 8), (5, 10)) for start in (0, 8)]
    placement._assembled(weights, tensors, halves, np.dtype(np.float32))
    assert sorted(read) == [((0, 2), slice(5, 10)), ((1, 2), slice(5, 10))]


@pytest.mark.parametrize("shape", [(1,), (3, 1), (5, 32), (70, 33), (2, 3, 100)], ids=str)
def test_a_transposed_array_is_copied_whole(shape):
    source, target = np.arange(np.prod(shape)).reshape(shape[::-1]).T, np.full(shape, -1)
    copy_into(target, source)
    np.testing.assert_array_equal(target, source, strict=True)


@pytest.fixture
def file(tmp_path):
    rng = np.random.default_rng(0)
    names = ("bfloat16", "float16", "float32", "float64")
    arrays = {name: rng.standard_normal((3, 4, 5)).astype(jnp.dtype(name)) for name in names}
    safetensors.numpy.save_file(arrays | {"codes": np.int8([1, 2])}, tmp_path / "file", {"format": "pt"})
    return epath.Path(tmp_path / "file")


def test_ranges_of_a_file_are_what_safetensors_reads(file):
    ours, theirs = read_entries(file), safetensors.numpy.load_file(file)
    assert ours.keys() == theirs.keys() and ours["codes"].dtype == "I8"
    for name in theirs.keys() - {"codes"}:
        np.testing.assert_array_equal(ours[name].read(), theirs[name], strict=True)
        np.testing.assert_array_equal(ours[name].read(slice(1, 2)), theirs[name][1:2], strict=True)


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_cut_off_file_is_refused_from_its_header(file, kept):
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match="cut off or damaged"):
        read_entries(file)
