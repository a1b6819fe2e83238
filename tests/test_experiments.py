"""The side-by-side benchmarks: their arithmetic, and runs beside TRL and transformers on a tiny model."""

import dataclasses
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest

from experiments import decoding, grpo_step, harness, long_rows, models, peers, race
from mimo_jax.checkpoint.huggingface.tensor_names import tensors
from mimo_jax.errors import UserError
from mimo_jax.model.flops import layer_weights


def save_tiny_llama(folder):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    vocabulary = {word: index for index, word in enumerate("_.QA0123456789")}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", eos_token=".")
    tokenizer.chat_template = "{% for message in messages %}Q {{ message.content }} {% endfor %}A"
    tokenizer.save_pretrained(folder)
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def run_experiment(name, tmp_path, *flags):
    """The result file's content, and what was printed."""
    done = subprocess.run(
        [sys.executable, "-m", f"experiments.{name}", f"--out={tmp_path}/out.json", *flags],
        cwd=harness.ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1", "HF_HUB_OFFLINE": "1", "OMP_WAIT_POLICY": "PASSIVE"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    text = (tmp_path / "out.json").read_text()
    assert str(tmp_path) not in text
    return json.loads(text), done.stdout


@pytest.mark.slow
def test_the_timing_of_long_rows_trains_on_full_rows():
    config = long_rows.config_for("nano", 96).changed("optimizer", name="adamw")
    dense = dataclasses.replace(config.model.architecture, layers=("global_dense",))
    run = long_rows.timed(config.changed("model", architecture=dense), rows=2, repeats=1)
    assert run["tokens_in_update"] == 2 * 95  # A context's last token is only a target.


@pytest.mark.oracle
def test_the_benchmark_compares_like_with_like(tmp_path):
    pytest.importorskip("trl")
    save_tiny_llama(tmp_path / "model")
    rows = [{"question": " ".join(str(7**n)), "answer": "1"} for n in range(10)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = [f"--model={tmp_path}/model", f"--data={tmp_path}/rows.json", "--repeats=2"]
    result, table = run_experiment("grpo_step", tmp_path, *flags, "--arms", "adamw", "trl")

    ours, theirs = result["arms"].values()
    assert ours["later_steps"] == theirs["later_steps"] == 2
    assert ours["compilations_after_first_step"] == 0
    assert ours["against"]["trl"]["token_ratio"] == pytest.approx(1, abs=0.4)
    assert "adamw against it" in table


@pytest.mark.oracle
def test_decoding_arms_do_the_same_work_though_the_model_would_stop(tmp_path):
    save_tiny_llama(tmp_path / "model")
    flags = [f"--models={tmp_path}/model", "--batches=4", "--prompt_tokens=6", "--new_tokens=40"]
    arms = ["--arms", "mimo_jax", "transformers_float32"]
    result, _ = run_experiment("decoding", tmp_path, *flags, "--repeats=1", *arms)

    for arm in result["models"]["model"]["4"].values():
        decode_seconds = 4 * 40 / arm["end_to_end"]["median"] - arm["prefill_seconds"]["median"]
        assert arm["decode"]["median"] * decode_seconds == pytest.approx(4 * 39, rel=0.03)
        assert arm["agreement"] >= 0.75


def outcome(decode_seconds, likeliest=(5, 6), **rest):
    """Of two prompts with 11 new tokens each."""
    runs = [{"prefill_seconds": 1, "decode_seconds": s, "decoded_tokens": 20, **rest} for s in decode_seconds]
    return {"2": {"likeliest": likeliest, "runs": runs}}


@pytest.mark.parametrize("emulated", [False, True])
def test_trl_races_in_bfloat16_only_where_the_processor_has_it(emulated, monkeypatch):
    monkeypatch.setattr(peers, "torch_emulates_bfloat16", lambda: emulated)
    rivals = [name for name in grpo_step.default_arms() if name.startswith("trl")]
    assert rivals == (["trl_float32"] if emulated else ["trl", "trl_float32"])


def test_decoding_compares_decode_with_decode():
    outcomes = {"mimo_jax": outcome([2, 0.5, 1]), "peer": outcome([4], sampling_seconds=2)}
    batches = decoding.compare(outcomes, 11)

    ours = batches["2"]["mimo_jax"]
    assert ours["decode"] == {"median": 20, "min": 10, "max": 40}
    assert ours["end_to_end"]["median"] == 11
    assert ours["against"]["peer"] == pytest.approx({"decode": 4, "end_to_end": 2.5})
    assert ours["against"]["peer_without_sampling"] == pytest.approx({"decode": 2, "end_to_end": 1.5})
    lines = decoding.show({"models": {"tiny": batches}}).splitlines()
    assert "20.0 (10.0–40.0)" in lines[-3] and "4.00×" in lines[-2]


def test_decoding_refuses_arms_whose_models_differ():
    with pytest.raises(UserError, match="agree on 50%"):
        decoding.compare({"mimo_jax": outcome([1]), "peer": outcome([1], likeliest=(5, 7))}, 11)


def test_the_mixture_is_as_active_as_smollm2():
    config = models.moe_config()
    active = sum(layer_weights(config, kind) for kind in config.layers) + config.width * config.vocab_size
    assert active == pytest.approx(134.5e6, rel=0.03)
    assert sum(math.prod(tensor.shape) for tensor in tensors(config)) < 350e6


def test_random_weights_give_small_candidate_sets():
    weights = models.random_weights(dataclasses.replace(models.moe_config(layers=1), width=64))
    normalized = np.random.default_rng(0).normal(size=(32, 64))
    logits = np.sort((normalized * weights["final_norm"]["scale"]) @ weights["head"].T)[:, ::-1]
    mass = np.exp(logits - logits[:, :1]).cumsum(axis=1)
    assert 3 <= np.median((mass < 0.97 * mass[:, -1:]).sum(axis=1) + 1) <= 50


def test_a_peer_is_made_once_and_afresh_after_an_interruption(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise OSError

    with pytest.raises(OSError):
        peers.once(tmp_path / "peer", interrupted)
    peers.once(tmp_path / "peer", lambda folder: (folder / "whole").touch())
    folder = peers.once(tmp_path / "peer", interrupted)
    assert (folder / "whole").exists() and not (folder / "half").exists()


def test_a_cap_at_avx2_reaches_the_kernels_the_peers_and_the_result(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--own"})
    parser, llama_cpp = harness.make_parser("any", None), peers.LlamaCpp(tmp_path)
    uncapped = llama_cpp.environment
    for flags, cap in (([], None), (["--avx2"], "AVX2")):
        monkeypatch.setattr(sys, "argv", ["any", f"--out={tmp_path}/out.json", *flags])
        harness.run(parser, lambda _: {})
        assert json.loads((tmp_path / "out.json").read_text())["machine"].get("capped_at") == cap
    assert os.environ["XLA_FLAGS"] == "--own --xla_cpu_max_isa=AVX2"
    assert os.environ["MIMO_JAX_CXXFLAGS"] == "-mno-avx512f" and llama_cpp.environment != uncapped


def test_the_race_passes_flags_on_and_outlasts_a_failed_part(tmp_path, monkeypatch, capsys):
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments" / "__init__.py").touch()
    (tmp_path / "experiments" / "fails.py").write_text("raise SystemExit(1)")
    (tmp_path / "experiments" / "echoes.py").write_text("import sys; print(*sys.argv[1:])")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(race, "PARTS", {"fails": (), "echoes": ("repeats", "data")})

    assert not race.race(race.make_parser().parse_args(["--repeats=2", "--out=results"]))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "--out=results/echoes.json --repeats=2"
    assert "failed" in lines[-2] and "echoes.json" in lines[-1]
