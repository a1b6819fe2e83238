import gc
import inspect
import pathlib
import shutil

import jax
import numpy as np
import pytest
from support import runs
from support.servers import random_model  # noqa: F401

import mimo_jax
from mimo_jax import native
from mimo_jax.checkpoint.sources import ModelSource
from mimo_jax.inference import Model, kept
from mimo_jax.loaded import stored
from mimo_jax.sampling.replica import Replica

ROWS = [{"tokens": [3, *range(5, 5 + length), 4]} for length in (9, 1, 4, 7, 2)]
BRIEFLY = {"n": 3, "max_new_tokens": 8, "seed": 3}


def assert_same(found, expected, atol=1e-4):
    for own, other in zip(found, expected, strict=True):
        assert own.get("tokens") == other.get("tokens")
        np.testing.assert_allclose(own["logprobs"], other["logprobs"], atol=atol)


def live_bytes():
    return sum(x.nbytes for x in jax.live_arrays())


def forbid_reading(monkeypatch):
    for name in ("weights", "masters", "drafter_masters"):
        monkeypatch.setattr(ModelSource, name, lambda *_: pytest.fail("the weights were read again"))


def test_later_calls_read_nothing_and_compile_nothing(random_model, monkeypatch):  # noqa: F811
    expected = list(mimo_jax.sample(random_model, ["a b", "c"], **BRIEFLY))
    model = mimo_jax.load_model(random_model)
    forbid_reading(monkeypatch)
    (first,) = model.sample("a b", max_new_tokens=8, seed=3)
    with runs.compilations() as compiled:
        assert len(model.sample(["x" * 300, "y"], n=4, temperature=0, max_new_tokens=40)) == 8
        assert len(model.sample([str(x) for x in range(40)], top_p=0.9, top_k=5, max_new_tokens=30)) == 40
        again = model.sample(["a b", {"question": "c"}], **BRIEFLY)
    assert not compiled
    assert_same([first, *again], [expected[0], *expected])
    assert len(model.score(ROWS[0])) == 1


def test_the_engine_grows_only_for_a_call_that_needs_more(project, monkeypatch):
    monkeypatch.setattr(kept, "_SEQUENCE_TOKENS", 24)
    sizes, resize = [], Replica.resize
    monkeypatch.setattr(Replica, "resize", lambda self, to: (sizes.append(to.max_tokens), resize(self, to)))
    model = mimo_jax.load_model(project.plain())
    before = model.sample(ROWS, **BRIEFLY)
    model.sample(ROWS, max_new_tokens=13)
    assert sizes == [24]
    model.sample(ROWS, max_new_tokens=14)
    assert_same(model.sample(ROWS, **BRIEFLY), before)
    assert sizes == [24, 48]


def test_a_cache_that_would_fill_the_memory_is_halved_and_then_kept(project, monkeypatch):
    with mimo_jax.load_model(project.plain()) as model:
        gc.collect()
        before, expected = live_bytes(), model.sample(ROWS[0])
        cache = live_bytes() - before
    model = mimo_jax.load_model("plain")
    monkeypatch.setattr(stored, "device_capacity", lambda mesh: 3 * cache // 2)
    assert_same(model.sample(ROWS[0]), expected)
    assert live_bytes() - before < 0.6 * cache
    with runs.compilations() as compiled:
        model.sample(ROWS, max_new_tokens=5)
    assert not compiled


def test_a_call_gets_its_own_sizes_if_the_usual_ones_do_not_fit(project, monkeypatch):
    model = mimo_jax.load_model(project.plain())
    monkeypatch.setattr(stored, "device_capacity", lambda mesh: 120_000)
    assert_same(model.sample(ROWS, **BRIEFLY), mimo_jax.sample("plain", ROWS, **BRIEFLY))
    with pytest.raises(mimo_jax.UserError, match="do not fit"):
        model.sample(ROWS, n=32)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_call_that_is_cut_short_leaves_the_model_usable(project, monkeypatch, error):
    model, decode = mimo_jax.load_model(project.plain()), Replica.decode
    tasks = {"data": "my data/test.csv", "reward": "ideas.py:sevens"}
    expected, metrics = model.sample(ROWS, **BRIEFLY), model.evaluate(**tasks)

    def cut_short(self, *arguments):  # After the program has consumed the caches, and before they are kept.
        consumed = dict(self._caches)
        decode(self, *arguments)
        self._caches = consumed
        raise error

    for call in (lambda: model.sample(ROWS, n=20), lambda: model.evaluate(**tasks)):
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(Replica, "decode", cut_short)
            call()
        assert model.sample(ROWS, **BRIEFLY) == expected
    assert model.evaluate(**tasks) == metrics == mimo_jax.evaluate("plain", **tasks)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_scoring_reads_the_samplers_repacked_weights(project, monkeypatch, dtype):
    """The run's experts are packed in MXFP4, and the CPU kernels reorder all other bfloat16 matrices."""
    if dtype == "bfloat16" and not native.available():
        pytest.skip("the CPU kernels need a C++ compiler")
    expected = list(mimo_jax.score(project.recipe(), ROWS, dtype=dtype))
    model = mimo_jax.load_model("recipe", dtype=dtype)
    forbid_reading(monkeypatch)
    gc.collect()
    held = live_bytes()
    assert_same(model.score(ROWS), expected, atol=1e-4 if dtype == "float32" else 2e-2)
    assert live_bytes() <= held


def test_memory_is_freed_when_the_model_is_dropped_or_closed(project):
    project.plain()
    gc.collect()
    gc.disable()  # It must not wait for the collector.
    try:
        before, model = live_bytes(), mimo_jax.load_model("plain")
        model.evaluate("my data/test.csv", reward="exact")
        assert live_bytes() > before + 100_000
        del model
        assert live_bytes() < before + 1000
        with mimo_jax.load_model("plain") as model:
            model.score(ROWS)
        assert live_bytes() < before + 1000
    finally:
        gc.enable()
    with pytest.raises(mimo_jax.UserError, match="plain has been closed"):
        model.sample(ROWS)


def test_the_model_outlives_its_checkpoint(project):
    mimo_jax.export(project.plain(), "expected")
    model = mimo_jax.load_model("plain")
    expected = model.sample("12", **BRIEFLY), model.evaluate("my data/test.csv", reward="exact")
    runs.train("plain", "--config.steps=3")
    model.export("moved on")
    assert runs.files("moved on") == runs.files("expected")
    runs.train("plain", "--config.steps=4")
    with pytest.raises(mimo_jax.UserError, match=r"cannot export .*plain@rl:2: its files were removed"):
        model.export("pruned")
    assert not pathlib.Path("pruned").exists()
    unused = mimo_jax.load_model("plain")
    shutil.rmtree("plain")
    assert (model.sample("12", **BRIEFLY), model.evaluate("my data/test.csv", reward="exact")) == expected
    assert unused.sample("12", **BRIEFLY) and unused.evaluate("my data/test.csv", reward="exact")


def test_a_folder_that_was_written_over_is_not_exported(project, monkeypatch):
    for step in (1, 2):
        mimo_jax.export(f"{project.plain(f'run{step}')}@{step}", f"folder{step}")
    model, root = mimo_jax.load_model("folder1"), pathlib.Path.cwd()
    expected = list(mimo_jax.score("folder1", ROWS))
    monkeypatch.chdir("my data")
    model.export("copy")
    (root / "folder1/model.safetensors").write_bytes((root / "folder2/model.safetensors").read_bytes())
    assert model.score(ROWS) == expected == list(mimo_jax.score("copy", ROWS))
    with pytest.raises(mimo_jax.UserError, match="removed or changed"):
        model.export("other")


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("mesh", [{"expert": 2, "tensor": 2}, {"fsdp": 2, "context": 2}], ids=str)
def test_a_mesh_gives_what_one_device_does(project, mesh):
    model = mimo_jax.load_model(project.recipe(), mesh=mesh)
    assert repr(model).endswith("recipe@rl:4, float32, 4 device(s)>")
    assert_same(model.sample(ROWS, **BRIEFLY), mimo_jax.sample("recipe", ROWS, **BRIEFLY))
    with runs.compilations() as compiled:
        model.sample(ROWS[0]), model.sample(ROWS, n=20)
    assert not compiled
    assert_same(model.score(ROWS * 4), mimo_jax.score("recipe", ROWS * 4))
    assert_same(mimo_jax.score("recipe", ROWS, mesh=mesh), model.score(ROWS))


@pytest.mark.cpu
def test_mistakes_are_named_at_the_call(project, capsys):
    project.plain()
    for mesh, message in [
        ({"tensr": 2}, "mesh.tensor"),
        ({"tensor": 4}, "number of heads"),
        ({"data": 3}, "does not divide the 8"),
        (2, "mesh is a section"),
    ]:
        with pytest.raises(mimo_jax.UserError, match=message):
            mimo_jax.load_model("plain", mesh=mesh)
    model = mimo_jax.load_model("plain")
    with pytest.raises(mimo_jax.UserError, match="temperature"):
        model.sample("1", temperature=-1)
    with pytest.raises(TypeError, match=r"sample\(\) has no option 'temprature'.*'temperature'"):
        mimo_jax.sample("plain", ROWS, temprature=0)
    for function in (mimo_jax.evaluate, mimo_jax.export):
        with pytest.raises(mimo_jax.UserError, match="A loaded one has methods"):
            function(model, "my data/test.csv")
    pathlib.Path("12").touch()
    assert len(model.sample("12")) == 1 and "pass a pathlib.Path" in capsys.readouterr().err
    assert len(model.sample(pathlib.Path("my data/test.csv"))) == 4

    def samples(completions, **_):
        return [len(model.sample("1"))] * len(completions)

    with pytest.raises(mimo_jax.UserError, match="one call at a time"):
        model.evaluate("my data/test.csv", reward=samples)


@pytest.mark.parametrize("name", ["sample", "score", "evaluate", "export"])
def test_each_option_shows_in_the_signature_and_is_documented(name):
    docs = getattr(Model, name).__doc__ + mimo_jax.load_model.__doc__
    options = inspect.signature(getattr(mimo_jax, name)).parameters
    assert "dtype" in options and "options" not in options
    assert not [option for option in options if f" {option}:" not in docs and f" {option}," not in docs]
