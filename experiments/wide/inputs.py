"""Makes the inputs, each in a small and a large size. Their text is the prose of Python's own help."""

import csv
import itertools
import json
import random
import re
import shutil
import string
import wave
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mimo_jax
from experiments.wide.jobs import Job

NEW_TOKENS = 24


def sentences() -> Iterator[str]:
    """Without end. Each has from 6 to 30 words, in ASCII."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][a-z]+(?: [a-z,]{1,14}){5,29}\.", text)
    return itertools.cycle(dict.fromkeys(found))


def _write_lines(file: Path, rows: Iterable[Any]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _questions(count: int) -> Iterator[dict[str, str]]:
    for text in itertools.islice(sentences(), count):
        yield {"question": f"How many words has this? {text}", "answer": str(len(text.split()))}


def _chats(count: int) -> Iterator[dict[str, Any]]:
    texts = sentences()
    for _ in range(count):
        turns = [(role, " ".join(itertools.islice(texts, 2))) for role in ("user", "assistant")]
        yield {"messages": [{"role": role, "content": text} for role, text in turns]}


def questions(job: Job, folder: Path) -> None:
    _write_lines(folder / "rows.jsonl", _questions(job.size(1, 32)))


def many_questions(job: Job, folder: Path) -> None:
    _write_lines(folder / "rows.jsonl", _questions(job.size(10, 10_000)))


def token_rows(job: Job, folder: Path) -> None:
    """Texts of one to eight sentences, as the model's tokens."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{job.input(model)}/files/tokenizer.json")
    texts = sentences()
    rows = (" ".join(itertools.islice(texts, 1 + 3 * n % 8)) for n in range(job.size(1, 32)))
    _write_lines(folder / "rows.jsonl", ({"tokens": tokenizer.encode(row).ids} for row in rows))


def chat_files(job: Job, folder: Path) -> None:
    """The same chats in each format. The CSV holds Python's literals, as pandas writes them."""
    import pyarrow.parquet

    rows = [{"id": n, **chat} for n, chat in enumerate(_chats(job.size(10, 50_000)))]
    _write_lines(folder / "rows.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    with open(folder / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows[:10_000])])


def moe_model(job: Job, folder: Path) -> None:
    """A Qwen3-MoE of 330 million random weights, with the tokenizer of `model`."""
    if job.large:
        (folder / "files").symlink_to(folder.with_name("small") / "files")
        return
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.input(model) / "files")
    sizes = {"hidden_size": 768, "num_hidden_layers": 8, "num_attention_heads": 12, "head_dim": 128}
    sizes |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
    config = transformers.Qwen3MoeConfig(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, norm_topk_prob=True, **sizes
    )
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "files")
    tokenizer.save_pretrained(folder / "files")


def answer_files(job: Job, folder: Path) -> None:
    """Two evaluations' answers, with four rollouts of each task."""
    for name, chance in (("a", 0.5), ("b", 0.55)):
        texts, draw, rows = sentences(), random.Random(name).random, []
        for task, row in enumerate(_questions(job.size(10, 10_000))):
            shared = {"task": f"t{task}", "prompt": row["question"], "answer": row["answer"]}
            passes = [draw() < chance for _ in range(4)]
            rows += [shared | {"completion": next(texts), "reward": float(x), "passed": x} for x in passes]
        _write_lines(folder / f"{name}.jsonl", rows)


def prose(job: Job, folder: Path) -> None:
    texts = sentences()
    lines = (" ".join(itertools.islice(texts, 8)) for _ in range(job.size(100, 8_000)))
    (folder / "text.txt").write_text("\n".join(lines))


def functions(job: Job, folder: Path) -> None:
    """Tasks in MBPP's form."""

    def row(n: int, text: str) -> dict[str, Any]:
        code = f"def longer(text):\n    return [x for x in text.split() if len(x) > {n % 7}]"
        wanted = [[x for x in part.split() if len(x) > n % 7] for part in (text, text[:20], "")]
        tests = [f"assert longer({x!r}) == {y!r}" for x, y in zip((text, text[:20], ""), wanted, strict=True)]
        return {"text": f"Find the words of over {n % 7} letters.", "code": code, "test_list": tests}

    _write_lines(folder / "rows.jsonl", map(row, range(job.size(1, 64)), sentences()))


def _photograph(height: int, width: int, seed: int) -> Any:
    """Smooth colours under some grain, which compress about as a photograph does."""
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(224, size=(9, 12, 3), dtype=np.uint8)).resize((width, height))
    return np.asarray(smooth) + rng.integers(16, size=(height, width, 1), dtype=np.uint8)


def _write_sound(file: Path, seconds: float, rate: int, seed: int) -> None:
    import numpy as np

    rng, times = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    samples = 9000 * np.sin(rng.uniform(900, 3000) * times) + rng.normal(0, 900, len(times))
    with wave.open(str(file), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(samples.astype("<i2").tobytes())


def media(job: Job, folder: Path) -> None:
    import numpy as np
    from PIL import Image

    from mimo_jax.data.media.generated import mp4

    Image.fromarray(_photograph(*job.size((240, 320), (3000, 4000)), 0)).save(folder / "image", "JPEG")
    _write_sound(folder / "audio", job.size(2, 600), 44_100, 0)
    scene = _photograph(*job.size((120, 160), (720, 1280)), 1)
    (folder / "video").write_bytes(mp4([np.roll(scene, 8 * n, 1) for n in range(job.size(2, 40))]))


def lessons(job: Job, folder: Path) -> None:
    """For the stages: sentences to continue, pictures with captions, and sounds."""
    from PIL import Image

    texts = [text for text in itertools.islice(sentences(), job.size(100, 10_000)) if len(text) >= 64]
    rows = [{"prompt": text[:40], "answer": text[40:64].strip()} for text in texts]
    _write_lines(folder / "rows.jsonl", rows)
    (folder / "text.txt").write_text("\n".join(texts))
    (folder / "sounds").mkdir()
    for n in range(job.size(8, 128)):
        Image.fromarray(_photograph(32, 32, n)).save(folder / f"{n}.png")
        _write_sound(folder / "sounds" / f"{n}.wav", 1.5, 8000, n)
    captions = ({"image": f"{n % job.size(8, 128)}.png", "text": text} for n, text in enumerate(texts))
    _write_lines(folder / "captions.jsonl", captions)


def model(job: Job, folder: Path) -> None:
    """A link to the model's folder, so that no arm asks the hub."""
    from mimo_jax.checkpoint import huggingface

    (folder / "files").symlink_to(Path(huggingface.locate(job.model)).resolve())


def peer_dtype(job: Job, folder: Path) -> None:
    import torch

    from experiments import peers

    torch.set_num_threads(1)  # Threads that wait for a busy core would blur the difference.
    (folder / "name").write_text("float32" if peers.torch_emulates_bfloat16() else "bfloat16")


def little_model() -> dict[str, Any]:
    """The config keys of a model of 1.7 million weights that reads characters. It is quick to compile."""
    heads = {"heads": 4, "kv_heads": 2, "qk_dim": 64, "v_dim": 64, "rope_dim": 64}
    architecture = {"vocab_size": 128, "width": 256, "ffn_width": 832, "max_positions": 1024}
    architecture |= {"layers": ("global_dense",) * 2, "global_attention": heads}
    return {"architecture": architecture, "alphabet": string.printable}


def _run_of_one_step(options: dict[str, Any], folder: Path) -> None:
    _write_lines(folder / "rows.jsonl", _questions(1))
    sft = {"steps": 1, "batch": 1, "optimizer": {"name": "adamw"}}
    config = {"model": options, "steps": 0, "sft": sft, "data": {"train": str(folder / "rows.jsonl")}}
    mimo_jax.train(config, folder / "run")
    shutil.rmtree(folder / "run" / "checkpoints" / "sft" / "1" / "optimizer")


def little_run(job: Job, folder: Path) -> None:
    """A workdir of the little model, in both sizes."""
    _run_of_one_step(little_model(), folder)


def trained(job: Job, folder: Path) -> None:
    """A workdir, and its export in float32: of the little model, or of the real one."""
    _run_of_one_step(job.size(little_model(), {"source": job.model}), folder)
    mimo_jax.export(folder / "run", folder / "export")
