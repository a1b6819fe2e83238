import jax
import numpy as np
import pytest
from etils import epath
from support.models import MIMO, random_params, randomized

from mimo_jax import mesh
from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint import lazy, store
from mimo_jax.errors import UserError
from mimo_jax.model import lora
from mimo_jax.model.parameters import parameter_shardings

OPTIONS = {"rank": 2, "alpha": 3.0}


def saved(workdir, **progress):
    """A checkpoint whose experts, and whose matrices' rows, lie in several chunks."""
    devices, params = mesh.make_mesh(mesh.MeshConfig(fsdp=2, expert=4)), random_params(MIMO)
    shapes = jax.eval_shape(
        lambda key: lora.init_adapter(lora.LoraConfig(**OPTIONS), MIMO, key), jax.random.key(0)
    )
    items = {"policy": jax.device_put(params, parameter_shardings(params, devices))}
    items["adapter"] = jax.device_put(randomized(shapes))
    checkpoint = store.Checkpoint(epath.Path(workdir), "rl", 1)
    checkpoint.save(lambda checkpoint: checkpoint.write(items), progress)
    return checkpoint, params, items["adapter"]


def exported(checkpoint, out):
    hf.export(hf.ModelCard(MIMO), lazy.lazy_params(checkpoint, "policy"), out, layout="unquantised")
    return hf.read_params(out, MIMO)


@pytest.mark.parametrize("name", ["run 100%", "lr[1e-3]"])  # Orbax's two formats.
def test_an_export_reads_a_checkpoint_once_and_a_few_experts_at_a_time(tmp_path, monkeypatch, name):
    (checkpoint, params, _), blocks = saved(tmp_path / name), []
    read = lazy._Item._read

    def noting(item, name, index):
        value, (_, block) = read(item, name, index), item._held[name]
        blocks.extend([] if any(block is seen for _, seen in blocks) else [(name, block)])
        return value

    monkeypatch.setattr(lazy._Item, "_read", noting)
    jax.tree.map(np.testing.assert_array_equal, exported(checkpoint, tmp_path / "out"), params)
    assert sum(block.size for _, block in blocks) == sum(leaf.size for leaf in jax.tree.leaves(params))
    assert {block.shape[1] for name, block in blocks if ".experts." in name} == {MIMO.moe.experts // 4}


def test_an_adapter_is_merged(tmp_path):
    checkpoint, params, adapter = saved(tmp_path / "run", lora=OPTIONS)
    found, expected = exported(checkpoint, tmp_path / "out"), lora.merged(params, adapter, 1.5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


def test_a_missing_chunk_is_an_error_and_not_zeros(tmp_path):
    checkpoint, _, _ = saved(tmp_path / "lr[1e-3]")
    (checkpoint.folder / "policy/embedding/c/0/0").unlink()
    with pytest.raises(UserError, match=r"@rl:1 is damaged: cannot read .*policy \(embedding"):
        exported(checkpoint, tmp_path / "out")
