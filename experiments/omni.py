"""Trains the variants of `omni` from random weights, and checks that they use their media.

A held-out answer is the likeliest one. The controls give each row another row's picture or sound, or a
video's frames in another order. `speech` needs the Free Spoken Digit Dataset, whose take 0 is held out.
"""

import argparse
import base64
import io
import json
import tempfile
import wave
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import mimo_jax
from experiments import harness
from mimo_jax.data.generated import generate_rows
from mimo_jax.data.media.generated import mp4
from mimo_jax.data.media.streams import read_frames

_VARIANTS = ("digits", "flashes", "speech", "svg")
_KINDS = {"digits": "image", "flashes": "video", "speech": "audio"}
_COPIES = 20  # Of each recording to train on.

Rows = list[dict[str, Any]]


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    if "speech" in flags.variants and not flags.fsdd:
        raise mimo_jax.UserError("speech needs --fsdd=FOLDER; or leave it out of --variants")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(flags.workdir or scratch)
        return {"seed": flags.seed, **{name: one(name, folder / name, flags) for name in flags.variants}}


def one(variant: str, folder: Path, flags: argparse.Namespace) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    workdir, keys, held_out = folder / "run", [f"--config.seed={flags.seed}", *flags.keys], Rows()
    if variant == "speech":
        train, held_out = spoken_digits(Path(flags.fsdd))
        files = dict.fromkeys(("data.train", "audio_tokenizer.sounds"), write(folder / "train.jsonl", train))
        files["data.eval"] = write(folder / "test.jsonl", held_out)
        keys += [f"--config.{key}={file}" for key, file in files.items()]
    elif variant != "svg":
        held_out = [row.values for row in generate_rows(f"generated:{variant}", "test")]
    result: dict[str, Any] = {"seconds": harness.train(workdir, f"--config=omni:{variant}", *keys)}
    rows = mimo_jax.read_metrics(workdir)
    if variant == "svg":
        return result | replication([row for row in rows if row["stage"] == "rl"])

    def accuracy(name: str, rows: Rows) -> dict[str, float]:
        found = mimo_jax.evaluate(workdir, write(folder / f"{name}.jsonl", rows), temperature=0)
        return {key: found[key] for key in ("tasks", "pass_rate", "pass_rate_low", "pass_rate_high")}

    control = (shuffled_frames if variant == "flashes" else swapped)(held_out, _KINDS[variant])
    result |= {"held_out": accuracy("held_out", held_out), "control": accuracy("control", control)}
    if levels := [row for row in rows if "eval/level/1/error" in row]:
        errors = {int(key.split("/")[2]): x for key, x in levels[-1].items() if key.startswith("eval/level")}
        result["error_by_level"] = [errors[level] for level in sorted(errors)]
    return result


def replication(rows: Rows) -> dict[str, Any]:
    evaluated = [row for row in rows if "eval/reward" in row]
    return {
        "held_out_similarity": {row["step"]: row["eval/reward"] for row in evaluated},
        "largest_logprob_gap": max(row.get("logprob_gap") or 0 for row in rows),
    }


def swapped(rows: Rows, kind: str) -> Rows:
    order = np.random.default_rng(0).permutation(len(rows))
    return [rows[at] | {kind: rows[other][kind]} for at, other in zip(order, np.roll(order, 1), strict=True)]


def shuffled_frames(rows: Rows, kind: str) -> Rows:
    rng = np.random.default_rng(0)
    frames = (np.stack([*read_frames(row[kind], "mp4", range(4))]) for row in rows)
    return [row | {kind: mp4(list(rng.permutation(own)))} for row, own in zip(rows, frames, strict=True)]


def spoken_digits(folder: Path) -> tuple[Rows, Rows]:
    """Each training recording comes many times, at other speeds and volumes and with a little noise."""
    rng, train, test = np.random.default_rng(0), Rows(), Rows()
    for path in sorted(folder.glob("*.wav")):
        digit, _, take = path.stem.split("_")
        sounds = [path.read_bytes()] if take == "0" else [varied(path, rng) for _ in range(_COPIES)]
        (test if take == "0" else train).extend(
            {"audio": x, "question": "?", "answer": digit} for x in sounds
        )
    return train, test


def varied(path: Path, rng: np.random.Generator) -> bytes:
    with wave.open(str(path)) as source, wave.open(file := io.BytesIO(), "w") as target:
        sound = np.frombuffer(source.readframes(source.getnframes()), "<i2")
        places = np.arange(rng.uniform(0, 0.05 * len(sound)), len(sound) - 1, rng.uniform(0.9, 1.1))
        sound = np.interp(places, np.arange(len(sound)), sound) * 2 ** rng.uniform(-1.5, 1)
        sound += rng.normal(0, rng.uniform(0, 0.02) * sound.std(), len(sound))
        target.setparams(source.getparams())
        target.writeframes(sound.clip(-32768, 32767).astype("<i2").tobytes())
    return file.getvalue()


def write(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    def url(content: bytes) -> str:
        return f"data:;base64,{base64.b64encode(content).decode()}"

    path.write_text("".join(json.dumps(row, default=url) + "\n" for row in rows))
    return str(path)


if __name__ == "__main__":
    parser = harness.make_parser("omni", __doc__)
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=_VARIANTS)
    parser.add_argument("--fsdd", help="A folder of files such as 7_theo_5.wav")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workdir", help="Keeps the runs. One that is resumed is not timed")
    parser.add_argument("keys", nargs="*", help="After --, flags for `train`")
    harness.run(parser, measure)
