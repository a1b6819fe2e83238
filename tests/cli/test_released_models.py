"""The commands on a folder in Xiaomi's layout, and a run's way into one."""

import json
import pathlib
import shutil

import jax
import numpy as np
import pytest
from support import released as xiaomi
from support.released import raw_tensors
from support.runs import PLAIN, run, train, write_jsonl

from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.mesh import make_mesh

pytestmark = pytest.mark.slow


def greedy(model, *flags):
    write_jsonl("prompts.jsonl", [{"tokens": [5, 9, 6, 7, 8, 5, 11]}])
    options = ("--input=prompts.jsonl", "--temperature=0", "--max_new_tokens=8")
    return run("sample", f"--model={model}", *options, *flags).rows[0]["tokens"]


def test_a_release_drafts_with_dflash_and_with_mtp(project):
    xiaomi.write_release(pathlib.Path("release"), "v2.6-flash")
    plain = greedy("release")
    assert len(plain) > 4 and greedy("release", "--draft") == plain
    shutil.rmtree("release/dflash")
    assert greedy("release", "--draft") == plain


def test_a_run_goes_out_in_a_released_layout_with_its_drafter(project):
    workdir = project.recipe()
    result = run("export", f"--model={workdir}", "--out=out", "--layout=v2.6")
    assert result.status == 0 and "rounds trained matrices to FP8, which" in result.err
    trained, exported, mesh = open_model(workdir), open_model("out"), make_mesh()
    assert exported.drafter == trained.drafter and exported.released_in_mxfp4
    masks = [np.asarray(source.drafter_masters(mesh)["mask"]) for source in (exported, trained)]
    np.testing.assert_allclose(*masks, rtol=2**-8)
    assert run("export", f"--model={workdir}", "--out=plain").status == 0
    experts = [
        hf.read_params(out, trained.card.config)["layers"]["window_moe"]["ffn"]["experts"]["down"]
        for out in ("out", "plain")
    ]
    np.testing.assert_array_equal(*experts)
    assert "did you mean 'v2.6'" in run("export", f"--model={workdir}", "--out=new", "--layout=V2.6").error


def test_a_release_is_trained_with_speculation_and_goes_out_whole(project):
    xiaomi.write_release(release := pathlib.Path("release"), "v2.6-flash")
    Tokenizer.characters("0123456789").save(release)
    keys = {"model.source": release, "model.architecture": None, "model.mxfp4": True, "steps": 1}
    train("run", *(f"--config.{key}={value}" for key, value in keys.items()), config=PLAIN)
    assert json.loads(pathlib.Path("run/metrics.jsonl").read_text())["draft/accepted_length"] >= 1

    moved = release.rename("moved")
    assert "--carry=MODEL" in run("export", "--model=run", "--out=out").error
    assert run("export", "--model=run", "--out=exact", "--carry=moved").status == 0
    trained, exported = (open_model(name).masters(make_mesh())["layers"] for name in ("run", "exact"))
    for kind, layer in trained.items():
        np.testing.assert_equal(*jax.device_get((exported[kind]["attention"], layer["attention"])))

    assert run("export", "--model=run", "--out=out", "--carry=moved", "--layout=v2.6").status == 0
    before, after = raw_tensors(moved), raw_tensors(out := pathlib.Path("out"))
    forms = [{name: (t["dtype"], t["shape"]) for name, t in each.items()} for each in (before, after)]
    assert forms[0] == forms[1] and before["model.norm.weight"] != after["model.norm.weight"]
    assert all(after[name] == before[name] for name in before if "mtp" in name)
    assert raw_tensors(out / "audio_tokenizer") == raw_tensors(moved / "audio_tokenizer")
    assert raw_tensors(out / "dflash") == raw_tensors(moved / "dflash")
    assert all((out / name).exists() for name in xiaomi.FILES)
