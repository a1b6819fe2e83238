"""The arms that read and write: data files, text, weights and media; and verification."""

import ast
import concurrent.futures
import dataclasses
import functools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mimo_jax
from experiments import harness
from experiments.wide import inputs
from experiments.wide.jobs import HELD, Done, Job, command, json_lines
from experiments.wide.using import our_tokenizer


def _chats_read(chats: list[Any]) -> Done:
    return Done(len(chats), value=sum(len(chat[-1]["content"]) for chat in chats))


def read_rows(suffix: str, job: Job) -> Done:
    from mimo_jax.data import readers

    rows = readers.read_rows(job.input(inputs.chat_files) / f"rows.{suffix}")
    return _chats_read([row.get("messages") for row in rows])


def arrow_rows(suffix: str, job: Job) -> Done:
    """What `datasets` reads with, without its cache, as far as Python's own objects."""
    from pyarrow import csv, json, parquet

    read = {"jsonl": json.read_json, "parquet": parquet.read_table, "csv": csv.read_csv}[suffix]
    chats = [row["messages"] for row in read(job.input(inputs.chat_files) / f"rows.{suffix}").to_pylist()]
    return _chats_read([*map(ast.literal_eval, chats)] if suffix == "csv" else chats)


def _in_memory(form: str, job: Job) -> Any:
    from pyarrow import parquet

    table = parquet.read_table(job.input(inputs.chat_files) / "rows.parquet")
    if form == "Dataset":
        import datasets

        return datasets.Dataset(table)
    return {"list": table.to_pylist, "DataFrame": table.to_pandas}[form]()


def held_rows(form: str, job: Job) -> Done:
    from mimo_jax.data import readers

    data, load_config = _in_memory(form, job), mimo_jax.load_config
    start = time.perf_counter()
    rows = readers.read_rows(load_config({}, {"data.train": data}).data.train)
    return dataclasses.replace(
        _chats_read([x.get("messages") for x in rows]), seconds=time.perf_counter() - start
    )


def datasets_rows(form: str, job: Job) -> Done:
    """As TRL gets them: into a Dataset, which takes their fingerprint, and out as Python's objects."""
    import datasets

    data, start = _in_memory(form, job), time.perf_counter()
    make = {"list": datasets.Dataset.from_list, "DataFrame": datasets.Dataset.from_pandas}
    rows = (make[form](data) if form in make else data).to_list()
    return dataclasses.replace(
        _chats_read([x["messages"] for x in rows]), seconds=time.perf_counter() - start
    )


def _answer_files(job: Job) -> list[Path]:
    return [job.input(inputs.answer_files) / f"{name}.jsonl" for name in "ab"]


def compare_call(job: Job) -> Done:
    (found,) = mimo_jax.compare(*_answer_files(job)).overall
    return Done(found.tasks, value=found.difference)


def compare_command(job: Job) -> Done:
    """It writes the page too."""
    lines = command("report", *_answer_files(job), out=Path(job.scratch, "page.html"), json=True)
    (found,) = json.loads("".join(lines))["comparisons"][0]["overall"]
    return Done(found["tasks"], value=found["difference"])


def pandas_compare(job: Job) -> Done:
    import pandas
    from scipy import stats

    a, b = (pandas.read_json(file, lines=True).groupby("task").passed.mean() for file in _answer_files(job))
    return Done(len(a), value=sum(stats.ttest_rel(b, a).confidence_interval()) / 2)


def tokenize_corpus(job: Job) -> Done:
    from mimo_jax.data.corpus import open_corpus

    tokenizer = our_tokenizer(str((job.input(inputs.model) / "files").resolve()))
    return Done(open_corpus(str(job.input(inputs.prose) / "text.txt"), None, tokenizer, 0).size)


def tokenizers_corpus(job: Job) -> Done:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{job.input(inputs.model)}/files/tokenizer.json")
    lines = (job.input(inputs.prose) / "text.txt").read_text().splitlines(keepends=True)
    return Done(sum(len(encoding.ids) for encoding in tokenizer.encode_batch_fast(lines)))


def _megabytes(arrays: Any) -> float:
    return sum(array.nbytes for array in arrays) / 1e6


def _masters(source: Path) -> Any:
    import jax

    from mimo_jax import runtime
    from mimo_jax.checkpoint.sources import open_model
    from mimo_jax.mesh import make_mesh

    runtime.start()
    return jax.tree.leaves(jax.block_until_ready(open_model(source).masters(make_mesh())))


def load_weights(name: str, job: Job) -> Done:
    return Done(_megabytes(_masters(job.input(inputs.trained) / name)))


def _exported(job: Job) -> dict[str, Any]:
    from safetensors import numpy

    return numpy.load_file(job.input(inputs.trained) / "export" / "model.safetensors")


def safetensors_load(job: Job) -> Done:
    return Done(_megabytes(_exported(job).values()))


def save_checkpoint(job: Job) -> Done:
    from mimo_jax.checkpoint import arrays, store  # noqa: F401 (Orbax's import is not to be timed)

    items = {"policy": _masters(job.input(inputs.trained) / "export")}
    start = time.perf_counter()
    store.Checkpoint(store.absolute(job.scratch), "sft", 1).save(lambda own: own.write(items), {})
    return Done(_megabytes(items["policy"]), time.perf_counter() - start)


def _save_safetensors(tensors: dict[str, Any], job: Job) -> float:
    """It waits for the disk, as mimo-jax does."""
    from safetensors import numpy

    numpy.save_file(tensors, file := Path(job.scratch, "model.safetensors"))
    with open(file) as saved:
        os.fsync(saved.fileno())
    return _megabytes(tensors.values())


def safetensors_save(job: Job) -> Done:
    tensors, start = _exported(job), time.perf_counter()
    return Done(_save_safetensors(tensors, job), time.perf_counter() - start)


def safetensors_copy(job: Job) -> Done:
    return Done(_save_safetensors(_exported(job), job))


def _export(run: Callable[..., Any], job: Job) -> Done:
    run(model=job.input(inputs.trained) / "run", out=(out := Path(job.scratch, "export")))
    return Done((out / "model.safetensors").stat().st_size / 1e6)


def export_command(job: Job) -> Done:
    return _export(functools.partial(command, "export"), job)


def export_call(job: Job) -> Done:
    return _export(mimo_jax.export, job)


def _media_amount(media: Any) -> float:
    return media.height * media.width / 1e6 if media.kind == "image" else media.seconds


def prepare_media(kind: Any, job: Job) -> Done:
    """From the file to the input of MiMo's own encoders."""
    from etils import epath

    from mimo_jax import runtime
    from mimo_jax.data.media import files, items
    from mimo_jax.model.config import AudioConfig, VisionConfig

    runtime.tune()
    encoders = items.Encoders(VisionConfig(), AudioConfig())
    media = files.open_media(epath.Path(job.input(inputs.media) / kind), kind, kind)
    values = sum(items.values_of(item, encoders).size for item in items.items_of(media, encoders))
    return Done(_media_amount(media), value=values)


def _normalised(image: Any) -> int:
    """Resizes and normalises as Qwen2-VL's processor does. An image fills two frames of a slice."""
    import numpy as np
    from PIL import Image

    scale = min((8_388_608 / (image.width * image.height)) ** 0.5, 1)
    sides = [32 * (round(side / 32) if scale == 1 else int(side * scale / 32)) for side in image.size]
    pixels = np.asarray(image.resize(sides, Image.Resampling.BILINEAR), np.float32)
    return ((pixels - np.float32(120)) * np.float32(1 / 68)).size


def pillow_image(job: Job) -> Done:
    from PIL import Image

    with Image.open(job.input(inputs.media) / "image") as image:
        return Done(image.width * image.height / 1e6, value=2 * _normalised(image))


def pyav_video(job: Job) -> Done:
    import av

    with av.open(job.input(inputs.media) / "video") as container:  # It has a frame a second.
        container.streams.video[0].thread_type = "AUTO"
        values = [_normalised(frame.to_image()) for frame in container.decode(video=0)]
    return Done(len(values), value=sum(values))


def pyav_audio(job: Job) -> Done:
    import av
    import numpy as np
    from transformers import audio_utils

    resampler = av.AudioResampler("flt", "mono", 24_000)
    with av.open(job.input(inputs.media) / "audio") as container:
        frames = [x for frame in (*container.decode(audio=0), None) for x in resampler.resample(frame)]
    sound = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    filters = audio_utils.mel_filter_bank(481, 128, 0, 12_000, 24_000)
    window = audio_utils.window_function(960)
    mel = audio_utils.spectrogram(sound, window, 960, 240, mel_filters=filters, log_mel="log")
    return Done(len(sound) / 24_000, value=mel.size)


def _verified(verify: Callable[[Any], bool], job: Job) -> Done:
    rows = json_lines(job.input(inputs.functions) / "rows.jsonl")
    with concurrent.futures.ThreadPoolExecutor(harness.cores()) as pool:
        return Done(sum(pool.map(verify, rows)))


@functools.cache
def _workbench() -> Any:
    return HELD.enter_context(mimo_jax.Workbench("code"))


def verify(job: Job) -> Done:
    from experiments import verification

    bench = _workbench()
    return _verified(lambda row: verification.sandboxed(*bench.rows([row]), bench), job)


def verify_bare(job: Job) -> Done:
    from experiments import verification

    return _verified(functools.partial(verification.unsandboxed, folder=job.scratch), job)
