"""The side-by-side benchmark, against the real TRL on a tiny random model."""

import json
import os
import subprocess
import sys

import pytest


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


@pytest.mark.oracle
def test_the_benchmark_compares_like_with_like(tmp_path, request):
    pytest.importorskip("trl")
    save_tiny_llama(tmp_path / "model")
    rows = [{"question": " ".join(str(7**n)), "answer": "1"} for n in range(10)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = [f"--model={tmp_path}/model", f"--data={tmp_path}/rows.json", f"--out={tmp_path}/out.json"]
    subprocess.run(
        [sys.executable, "-m", "experiments.grpo_step", *flags, "--steps=3", "--arms", "adamw", "trl"],
        cwd=request.config.rootpath,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1", "HF_HUB_OFFLINE": "1", "OMP_WAIT_POLICY": "PASSIVE"},
        check=True,
    )

    text = (tmp_path / "out.json").read_text()
    assert str(tmp_path) not in text
    ours, theirs = json.loads(text)["arms"].values()
    assert ours["later_steps"] == theirs["later_steps"] == 2
    assert ours["compilations_after_first_step"] == 0
    assert ours["against"]["trl"]["token_ratio"] == pytest.approx(1, abs=0.4)
