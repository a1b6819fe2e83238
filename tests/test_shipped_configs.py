"""Every shipped config takes a step or two in each of its stages. Its model and its batch are cut down."""

import json
import wave

import numpy as np
import pytest
from support import trainers
from support.runs import leave_plots_blank
from support.sandboxes import sandboxes  # noqa: F401
from support.shipped import cut_down, few_layers, shipped

import mimo_jax
from mimo_jax.data import corpus
from mimo_jax.training import vocabulary

pytestmark = pytest.mark.usefixtures("sandboxes")


def users_files(spec, folder):
    """What a config asks its user for."""
    if spec.startswith("recipe"):
        text = " ".join(map(str, np.random.default_rng(0).choice(["Sort.", "to", "be", "or", "7"], 4000)))
        (folder / "text.txt").write_text(text)
        return {"pretrain.text": str(folder / "text.txt"), "pretrain.batch": 2, "midtrain.batch": 2}
    if spec != "omni:speech":
        return {}
    rows = [{"audio": f"{digit}.wav", "question": "?", "answer": str(digit)} for digit in range(10)]
    for digit, row in enumerate(rows):
        with wave.open(str(folder / row["audio"]), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes((9000 * np.sin(np.arange(2400) * (digit + 1) / 9)).astype("<i2").tobytes())
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return dict.fromkeys(("audio_tokenizer.sounds", "data.train", "data.eval"), str(path))


@pytest.mark.parametrize("spec", [*shipped()])
def test_it_stores_under_a_gigabyte_of_routes_a_step(spec):
    config = mimo_jax.load_config(spec)
    model, rollout = config.model.architecture, config.rollout
    tokens = rollout.prompts * rollout.group_size * (rollout.max_prompt_tokens + rollout.max_new_tokens)
    experts = model.moe_layers * model.moe.top_k if model and model.moe else 0
    assert not config.log.replay or tokens * experts * np.int16().nbytes < 10**9


def cases():
    for spec in shipped():
        if not spec.endswith(":smoke"):  # Cut down, it is the same as its whole.
            yield pytest.param(spec, marks=pytest.mark.oracle if spec == "mixed:ray" else pytest.mark.slow)


@pytest.mark.parametrize("spec", [*cases()])
def test_it_trains(spec, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "cache_folder", lambda: tmp_path / "corpora")
    trainers.share(monkeypatch)
    if spec != "nano":  # It has each kind of plot.
        leave_plots_blank(monkeypatch)
    whole = mimo_jax.load_config(spec)
    keys = cut_down(whole) | users_files(spec, tmp_path)
    if "model.merges" in keys:  # A stand-in's tokenizer learns from demonstrations, each in a sandbox.
        monkeypatch.setattr(vocabulary, "_STUDIED_TASKS", 8)
    for name, later in whole.later_runs.items():
        own = {key: x for key, x in cut_down(later).items() if key.endswith(("steps", "batch"))}
        own["teacher.tasks"] = 256  # An untrained teacher ends few of its turns.
        if later.model.source is None:
            own |= few_layers(later.model.architecture)
        keys |= {f"then.{name}.{key}": x for key, x in own.items()}
    config = mimo_jax.load_config(spec, keys)
    mimo_jax.train(config, tmp_path / "run")

    for folder, run in {"": config, **{f"then/{name}": x for name, x in config.later_runs.items()}}.items():
        rows = [row for row in mimo_jax.read_metrics(tmp_path / "run" / folder) if "seconds" in row]
        assert {row["stage"]: row["step"] for row in rows} == {
            name: x.steps for name, x in run.stages.items()
        }
        assert all(np.isfinite(row["grad_norm"]) and not row.get("failure_ratio") for row in rows)
