"""A flipped bit is refused by name, or else lies where nothing reads it."""

import pathlib
import random

import jax
import numpy as np
import pytest
from support import runs
from support.runs import project  # noqa: F401

import mimo_jax
from mimo_jax import mesh
from mimo_jax.checkpoint import lazy, store
from mimo_jax.errors import UserError
from mimo_jax.stages import replay

RNG = np.random.default_rng(0)
# OCDBT keeps a small chunk inside its tree, and a large one in a file of values.
VALUES = {
    "large": RNG.normal(size=(4, 512)).astype(np.float32),
    "small": np.zeros((4, 2), jax.numpy.bfloat16),
}


def placed(fsdp):
    return jax.device_put(VALUES, mesh.sharding(mesh.make_mesh(mesh.MeshConfig(fsdp=fsdp)), "embed"))


def flip(file, bit):
    with file.open("r+b", buffering=0) as opened:  # In place, since some disks flush a file that is replaced.
        opened.seek(bit // 8)
        (byte,) = opened.read(1)
        opened.seek(bit // 8)
        opened.write(bytes([byte ^ 1 << bit % 8]))


def saved(folder):
    checkpoint = store.Checkpoint(store.absolute(folder), "rl", 7)
    checkpoint.save(lambda same: same.write({"policy": placed(2)}), {"updates": 6, "rate": 0.25})
    return pathlib.Path(checkpoint.folder)


def on_another_mesh(checkpoint):
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), placed(4))
    return jax.device_get(checkpoint.restore("policy", like))


def lazily(checkpoint):
    leaves = lazy.lazy_params(checkpoint, "policy")
    return {name: np.stack([leaf[(row,)] for row in range(4)]) for name, leaf in leaves.items()}


@pytest.mark.parametrize("read", [on_another_mesh, lazily])
@pytest.mark.parametrize("name", ["run", "lr[1e-3]"])  # Orbax's two formats.
def test_no_flipped_bit_in_any_file_changes_what_is_read(tmp_path, name, read):
    folder, rng, refused = saved(tmp_path / name), random.Random(0), set()
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    # A lazy read widens bfloat16, which changes no value.
    expected = {k: x.astype(np.float32 if read is lazily else x.dtype).tobytes() for k, x in VALUES.items()}
    for file in files:
        for bit in rng.sample(range(8 * file.stat().st_size), 3):
            flip(file, bit)
            checkpoint = store.Checkpoint(store.absolute(tmp_path / name), "rl", 7)
            try:
                found = read(checkpoint)
            except UserError as error:
                assert str(folder) in str(error)
                refused.add(file)
            else:
                assert {k: x.tobytes() for k, x in found.items()} == expected
            flip(file, bit)
    unread = {file for file in files if "ocdbt.process_0" in file.parts or file.parent.name == "d"}
    assert refused >= set(files) - unread | {max(files, key=lambda file: file.stat().st_size)}


def test_every_bit_of_the_state_counts(tmp_path):
    state, workdir = saved(tmp_path) / "state.json", store.absolute(tmp_path)
    for bit in range(8 * state.stat().st_size):
        flip(state, bit)
        with pytest.raises(UserError, match=r"checkpoints/rl/7/state\.json"):
            _ = store.Checkpoint(workdir, "rl", 7).state
        flip(state, bit)


def test_an_amended_state_is_whole(tmp_path):
    saved(tmp_path)
    store.list_checkpoints(tmp_path)[0].amend(updates=9)
    (checkpoint,) = store.list_checkpoints(tmp_path)
    assert checkpoint.state["progress"] == {"updates": 9, "rate": 0.25}
    flip(pathlib.Path(checkpoint.folder / "policy/_METADATA"), 0)
    with pytest.raises(UserError, match=r"_METADATA \(its checksum does not match"):
        on_another_mesh(checkpoint)


def damage(workdir, item):
    """One bit of the embedding's values, or of the first of its moments."""
    arrays = runs.arrays(workdir, item)
    values = next(x for name, x in arrays.items() if name.endswith("embedding")).tobytes()
    files = pathlib.Path(store.find_checkpoint(str(workdir)).folder / item).rglob("*")
    (file,) = [file for file in files if file.is_file() and values in file.read_bytes()]
    flip(file, 8 * (file.read_bytes().index(values) + len(values) // 2))


TRAIN = ["train", runs.PLAIN, "--config.steps=3", "--config.checkpoint.keep=1"]
COMMANDS = {
    "resume": [*TRAIN, "--workdir=plain"],
    "fork": [*TRAIN, "--workdir=new", "--from=plain"],
    "source": [*TRAIN, "--workdir=new", "--config.model.architecture=None", "--config.model.source=plain"],
    "teacher": [*TRAIN, "--workdir=new", "--config.distill.steps=1", "--config.teacher.model=plain"],
    "sample": ["sample", "--model=plain", "--prompt=12"],
    "score": ["score", "--model=plain", "--input=tokens.jsonl"],
    "eval": ["eval", "--model=plain", "--data=my data/test.csv", "--reward=exact"],
    "export": ["export", "--model=plain", "--out=new"],
}


@pytest.mark.parametrize("command", [*COMMANDS, "optimizer"])
def test_each_command_refuses_it_by_name_and_deletes_nothing(project, command):  # noqa: F811
    damage(project.plain(), item := "optimizer" if command == "optimizer" else "policy")
    runs.write_jsonl("tokens.jsonl", [{"tokens": [5, 6, 7]}])
    before = runs.files("plain/checkpoints") | runs.files("plain/rollouts")
    error = runs.run(*COMMANDS.get(command, COMMANDS["resume"])).error
    assert "plain@rl:2 is damaged" in error and f"rl/2/{item}" in error and "checksum" in error
    assert runs.files("plain/checkpoints") | runs.files("plain/rollouts") == before


def test_a_server_does_not_start_on_it(project):  # noqa: F811
    damage(project.plain(), "policy")
    with pytest.raises(UserError, match="plain@rl:2 is damaged"), mimo_jax.serve("plain", port=0):
        pass


def test_the_groups_that_it_holds_are_checked_too(project):  # noqa: F811
    checkpoint = store.find_checkpoint(str(project.plain()))
    replay.write_held(checkpoint.folder, mimo_jax.read_rollouts("plain", 2))
    checkpoint._write_state(checkpoint._stored | {"files": checkpoint._file_checksums()})
    held = pathlib.Path(checkpoint.folder / "rollouts/000000.jsonl")
    held.write_text(held.read_text().replace('"step":0', '"step":1', 1))
    assert "000000.jsonl (its checksum does not match)" in runs.run(*COMMANDS["resume"]).error
