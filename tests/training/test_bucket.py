"""Model, data and workdir under gs://, through gcsfs and TensorStore, against an emulator on loopback."""

import signal

import pytest
from support import processes, runs

import mimo_jax

COPY = """
import sys, fsspec
for source, target in zip(sys.argv[1::2], sys.argv[2::2]):
    bucket = fsspec.filesystem("gcs")
    (bucket.get if source.startswith("gs://") else bucket.put)(source, target, recursive=True)
"""
# The policy of step 2 is in the bucket, and the arrays of its optimizer too, but not their index.
KILLED = """
import os, signal
from orbax.checkpoint import PyTreeCheckpointHandler
from mimo_jax.cli.main import run

def finalize(self, folder, original=PyTreeCheckpointHandler.finalize):
    if str(folder).endswith("rl/2/optimizer"):
        os.kill(os.getpid(), signal.SIGKILL)
    original(self, folder)

PyTreeCheckpointHandler.finalize = finalize
run()
"""


@pytest.mark.oracle
def test_a_run_in_a_bucket_survives_a_kill_during_a_save(project):
    mimo_jax.export(project.plain(), "model")
    flags = ["--config.model.architecture=None", "--config.steps=3", "--config.log.profile=(3,)"]
    runs.train("unbroken", *flags, "--config.model.source=model")
    flags += ["--config.model.source=gs://bucket/model", "--config.data.train=gs://bucket/train@1.jsonl"]
    train = ["train", runs.PLAIN, "--workdir=gs://bucket/my run", *flags]

    with processes.gcs_emulator() as environment:

        def python(*arguments, status=0):
            with processes.ended(project.python(*arguments, **environment)) as (process,):
                assert process.wait(600) == status, process.log.read_text()
            return process.log.read_text()

        python("-c", COPY, "model", "gs://bucket/model", "my data/train@1.jsonl", "gs://bucket/train@1.jsonl")
        python("-c", KILLED, *train, status=-signal.SIGKILL)
        python("-c", COPY, "gs://bucket/my run", "killed")
        assert runs.files("killed/checkpoints/rl/2/optimizer") and runs.checkpoints("killed") == ["rl:1"]
        assert "Resuming from gs://bucket/my run@rl:1" in python("-m", "mimo_jax", *train)
        python("-c", COPY, "gs://bucket/my run", "resumed")
    runs.assert_same_run("resumed", "unbroken")
    assert runs.files("resumed/profile") and not runs.files("resumed/checkpoints/rl/1")


def test_a_bucket_that_cannot_hold_checkpoints_is_refused_at_once(project):
    assert "on a disk or under gs://" in runs.run("train", runs.PLAIN, "--workdir=s3://bucket/run").error
