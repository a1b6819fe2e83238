import asyncio
import json
import pathlib

import jax
import numpy as np
import pytest
from orbax.checkpoint._src.serialization import serialization
from support.workdirs import make_workdir

from mimo_jax import mesh
from mimo_jax.checkpoint import arrays, store
from mimo_jax.errors import UserError

VALUES = {"w": np.arange(8 * 1024, dtype=np.float32).reshape(8, -1), "nested": {"count": np.int32(3)}}


def placed(fsdp):
    devices = mesh.make_mesh(mesh.MeshConfig(fsdp=fsdp))
    return jax.device_put(VALUES, {"w": mesh.sharding(devices, "embed"), "nested": mesh.sharding(devices)})


def like(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def saved(workdir, fsdp=1):
    checkpoint = store.Checkpoint(store.absolute(make_workdir(workdir)), "rl", 7)
    checkpoint.save(lambda same: same.write({"policy": placed(fsdp), "drafter": None}), {"updates": 6})
    return checkpoint


def pretend(workdir, *places):
    make_workdir(workdir)
    for place in places:
        folder = workdir.joinpath("checkpoints", *place.split(":"))
        folder.mkdir(parents=True)
        (folder / "state.json").write_text("{}")


def names(workdir):
    return [str(checkpoint).rpartition("@")[2] for checkpoint in store.list_checkpoints(workdir)]


def test_what_four_devices_saved_is_restored_on_any_mesh(tmp_path):
    saved(tmp_path, fsdp=4)
    checkpoint = store.find_checkpoint(str(tmp_path))
    assert checkpoint.state["progress"] == {"updates": 6} and checkpoint.restore("drafter", None) is None
    for fsdp in (8, 2, 1):
        restored = checkpoint.restore("policy", like(placed(fsdp)))
        np.testing.assert_equal(jax.device_get(restored), VALUES)
        assert restored["w"].addressable_shards[0].data.shape == (8 // fsdp, 1024)
    with pytest.raises(UserError, match="does not have this run's shapes"):
        checkpoint.restore("policy", like({"w": placed(1)["w"]}))


def test_no_more_than_the_largest_array_is_on_its_way_at_once(tmp_path, monkeypatch):
    tree, read, under_way, counts = dict.fromkeys("abc", placed(1)["w"]), serialization._read_shard, [], []

    async def counted(*arguments, **options):
        under_way.append(None)
        await asyncio.sleep(0.05)
        counts.append(len(under_way))
        return (await read(*arguments, **options), under_way.pop())[0]

    arrays.write(folder := store.absolute(tmp_path / "item"), tree)
    monkeypatch.setattr(serialization, "_read_shard", counted)
    monkeypatch.setattr(arrays, "_LEAST_READ_BYTES", 1)
    np.testing.assert_equal(jax.device_get(arrays.read(folder, like(tree))), jax.device_get(tree))
    assert counts == [1, 1, 1]


@pytest.mark.parametrize("name", ["a b/c@3", "{}/x/../y", "50%25 #1?é", "lr[1e-3]", "a*"])
def test_any_folder_name_serves(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    name = name.format(tmp_path)
    saved(name)
    for source in (name, f"{name}@7"):
        assert store.is_workdir(source)
        restored = store.find_checkpoint(source).restore("policy", like(placed(1)))
        np.testing.assert_equal(jax.device_get(restored), VALUES)


def test_a_checkpoint_is_named_by_step_stage_or_both(tmp_path):
    pretend(tmp_path, "sft:5", "sft:30", "rl:9", "rl:10")
    (tmp_path / "checkpoints/rl/11").mkdir()
    found = {"": "rl:10", "@9": "rl:9", "@009": "rl:9", "@sft": "sft:30", "@sft:5": "sft:5"}
    for suffix, place in found.items():
        checkpoint = store.find_checkpoint(f"{tmp_path}{suffix}")
        assert str(checkpoint).endswith(f"@{place}")
        assert store.could_name(f"{tmp_path}{suffix}", str(checkpoint))
        assert not store.could_name(f"{tmp_path}@8", str(checkpoint))
    for suffix in ("@5", "@11", "@draft", "@" + "9" * 5000):
        with pytest.raises(UserError, match="it has sft:5, sft:30, rl:9, rl:10"):
            store.find_checkpoint(f"{tmp_path}{suffix}")


def test_the_workdir_says_which_stages_there_are_and_in_which_order(tmp_path):
    pretend(tmp_path, "rl:1", "dpo:2", "sft:3")
    assert names(tmp_path) == ["sft:3", "rl:1"]
    run = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(run | {"stages": ["sft", "rl", "dpo"]}))
    assert names(tmp_path) == ["sft:3", "rl:1", "dpo:2"]


def test_pruning_keeps_the_newest_the_multiples_and_each_stages_last(tmp_path):
    pretend(tmp_path, "sft:1", "sft:3", "draft:1", *(f"rl:{step}" for step in range(1, 12)))
    for other in ("12", "notes"):
        (tmp_path / "checkpoints/rl" / other).mkdir()
    for checkpoint in store.list_checkpoints(tmp_path):  # One that cannot be read would be kept.
        checkpoint.save(lambda _: {}, {})
    store.prune(tmp_path, store.CheckpointConfig(keep=2, keep_every=4))
    assert names(tmp_path) == ["sft:3", "draft:1", "rl:4", "rl:8", "rl:10", "rl:11"]
    store.prune(tmp_path, store.CheckpointConfig(keep=1, keep_every=None))
    assert names(tmp_path) == ["sft:3", "draft:1", "rl:11"]
    assert {path.name for path in (tmp_path / "checkpoints/rl").iterdir()} == {"11", "notes"}


@pytest.mark.parametrize("damage", ["cut off", "missing"])
def test_damaged_arrays_are_explained(tmp_path, damage):
    checkpoint = saved(tmp_path)
    files = [path for path in pathlib.Path(checkpoint.folder).rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.unlink() if damage == "missing" else largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(UserError, match=r"cannot read .*policy.*go back to the checkpoint before"):
        checkpoint.restore("policy", like(placed(1)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_ver', "not valid JSON"),
        (json.dumps({"format_version": 1}), "lacks items or progress"),
        (json.dumps({"format_version": store.FORMAT_VERSION + 1}), "upgrade mimo-jax"),
    ],
)
def test_a_damaged_or_newer_state_is_explained(tmp_path, text, message):
    pretend(tmp_path, "rl:1")
    (tmp_path / "checkpoints/rl/1/state.json").write_text(text)
    with pytest.raises(UserError, match=message):
        store.find_checkpoint(str(tmp_path)).restore("policy", {})
