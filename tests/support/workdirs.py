"""Made-up rollouts and workdirs, and a bucket simulated in a folder."""

import io
import json
import os
import pathlib

import numpy as np
from etils import epath

from mimo_jax import storage
from mimo_jax.report.metrics import MetricsLog, SinksConfig
from mimo_jax.rl import types


def random_sequence(rng, length=None, text="42", reward=1.0, advantage=0.5):
    """A rollout of one turn with `length` tokens, or else of a random number of branches and turns."""

    def segment(generated):
        count = length or int(rng.integers(0, 6))
        tokens = rng.integers(0, 150_000, count, dtype=np.int32)
        if not generated:
            return types.Segment(tokens)
        offsets = np.cumsum([0, *rng.integers(1, 6, count)])
        sets = types.CandidateSets(rng.integers(0, 150_000, offsets[-1], dtype=np.int32), offsets)
        return types.Segment(
            tokens,
            generated=True,
            logprobs=-rng.exponential(size=count).astype(np.float32),
            entropy=rng.exponential(size=count).astype(np.float32),
            versions=rng.integers(0, 9, count, dtype=np.int32),
            candidates=sets if length or rng.random() < 0.7 else None,
            finish="stop" if rng.random() < 0.8 else "length",
        )

    def context():
        segments = tuple(segment(turn % 2 == 1) for turn in range(2 if length else rng.integers(1, 5)))
        routes = rng.integers(-1, 256, (sum(len(s.tokens) for s in segments), 3, 2), dtype=np.int16)
        return types.Context(segments, routes if length or rng.random() < 0.7 else None)

    contexts = tuple(context() for _ in range(1 if length else rng.integers(1, 3)))
    return types.Sequence(contexts, text, reward, {"number": 1.0, "number/parsed": rng.random()}, advantage)


def sample_of(sequences, prompt="6 * 7?", answer="42", columns=None, rejection=None, index=0):
    task = types.Task(prompt, answer, columns or {}, f"train.jsonl line {index + 1}")
    return types.Sample(index, task, f"<user>{prompt}</user>", tuple(sequences), rejection)


def make_workdir(path, rows=(), config=None, devices="8 x cpu"):
    run = {
        "format_version": storage.WORKDIR_VERSION,
        "config": config or {"seed": 0},
        "versions": {"jax": "0.10.2"},
        "hashes": {"data.train": "ab" * 32},
        "devices": devices,
    }
    storage.write_whole(epath.Path(path) / "config.json", json.dumps(run))
    with MetricsLog(path, SinksConfig(tensorboard=False)) as log:
        for row in rows:
            log.write(row)
    return path


def simulated_bucket(folder):
    """A context in which gs:// paths are objects in `folder`: no folders, append, rename or network.

    Processes that name the same folder share the bucket.
    """
    folder = pathlib.Path(folder)
    folder.mkdir(exist_ok=True)

    def file_of(path):
        return folder / path.removeprefix("gs://").replace("/", "%")

    class Upload(io.BytesIO):
        def __init__(self, path):
            super().__init__()
            self.path = path

        def close(self):
            if not self.closed:
                staged = folder / f".upload-{os.getpid()}-{id(self)}"
                staged.write_bytes(self.getvalue())
                staged.replace(file_of(self.path))
            super().close()

    def open_object(path, mode):
        assert mode in ("rb", "wb"), f"a bucket cannot open with {mode!r}"
        return Upload(path) if mode == "wb" else io.BytesIO(file_of(path).read_bytes())

    def listdir(path):
        prefix = file_of(path).name + "%"
        below = {name.removeprefix(prefix) for name in os.listdir(folder) if name.startswith(prefix)}
        if not below:
            raise FileNotFoundError(path)
        return list({name.split("%")[0] for name in below})

    def refuse(path, *args, **kwargs):
        raise AssertionError(f"not an operation on objects: {path}")

    def only_in_bucket(operation):
        def mock(original, path, *args, **kwargs):
            return (operation if path.startswith("gs://") else original)(path, *args, **kwargs)

        return mock

    others = "copy glob isdir makedirs mkdir rename replace rmtree stat walk".split()  # noqa: SIM905
    operations = dict.fromkeys(others, refuse) | {
        "open": open_object,
        "listdir": listdir,
        "exists": lambda path: file_of(path).exists(),
        "remove": lambda path: file_of(path).unlink(),
    }
    return epath.testing.mock_epath(**{name: only_in_bucket(each) for name, each in operations.items()})
