"""Makes the archive that a release's tests read: `python tests/release/record.py COMMIT`.

It takes that commit's code from git, trains `tiny.py` with it, and packs the user's files, the workdir, what
that code read back from it (`expected.json`), and the release's docs. Never make an old archive again with
newer code.
"""

import io
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tarfile
import tempfile

HERE = pathlib.Path(__file__).parent
FILES = {
    "tiny.py": """\
import mimo_jax


def get_config():
    config = mimo_jax.read_config("nano:smoke")
    heads = dict(heads=2, kv_heads=1, qk_dim=8, v_dim=4, rope_dim=4)
    config.model.architecture = dict(
        vocab_size=16, width=32, ffn_width=8, layers=["window_moe"], max_positions=48, init_std=0.3,
        global_attention=heads, window_attention=dict(heads, kv_heads=2, window=4, sinks=True),
        moe=dict(experts=3, top_k=2, width=32),
    )
    config.data.update(train="train.jsonl", eval="test.csv")
    config.reward = "exact,ideas.py:sevens*0.5"
    config.sft.update(batch=4, until_pass_rate=None)
    config.draft.update(batch=4, anchors=2)
    config.draft.model.update(block=3, window=8, taps=1)
    config.rollout.update(prompts=3, group_size=4, max_prompt_tokens=16, max_new_tokens=6, draft_block=3)
    config.micro_batch.update(rows=1, tokens=32)
    return config
""",
    "ideas.py": """\
def sevens(completion_ids, **_):
    return [ids.count(7) + len(ids) / 16 for ids in completion_ids]
""",
    # The release left `system` out of the prompt, and so out of the part of the data's hash that covers that.
    "train.jsonl": '{"system": "9", "question": "64", "answer": "46"}\n'
    + "".join(
        json.dumps({"question": number, "answer": "".join(sorted(number)), "level": len(number)}) + "\n"
        for number in ("850", "63696", "5111", "2698", "307", "41070", "7533")
    ),
    "test.csv": "question,answer\n175,157\n8132,1238\n",
}
RUN = """
import json, shutil
import mimo_jax
from mimo_jax.cli.commands import COMMANDS
from mimo_jax.sections import to_json

mimo_jax.train("tiny.py", "run")
rows = [{"tokens": [3, 7, 12, 5, 9, 9, 14, 6, 8, 11]}, {"tokens": [10, 4, 13]}]
groups = mimo_jax.read_rollouts("run", 2)
expected = {
    "flags": {name: command.required + command.optional for name, command in COMMANDS.items()},
    "names": mimo_jax.__all__,
    "rows": rows,
    "scores": {place: list(mimo_jax.score(f"run@{place}", rows)) for place in ("sft", "draft", "rl")},
    "greedy": list(mimo_jax.sample("run", [{"question": "314"}], temperature=0, max_new_tokens=6)),
    "routes": [c.routes.tolist() for group in groups for s in group.sequences for c in s.contexts],
    "configs": {x: to_json(mimo_jax.load_config(x)) for x in ("nano", "nano:smoke", "grpo", "grpo:report")},
}
shutil.copytree("run", "longer")
expected["step 3"] = mimo_jax.train(mimo_jax.load_config("tiny.py", {"steps": 3}), "longer")[-2]
expected["tasks of step 3"] = [[g.index, g.task.origin] for g in mimo_jax.read_rollouts("longer", 3)]
shutil.rmtree("longer")
json.dump(expected, open("expected.json", "w"))
"""


def anonymous(member):
    """Without the lock, which names a host, and the report, which any release can write again."""
    if pathlib.Path(member.name).name in (".lock", "report.html", "__pycache__"):
        return None
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


def record(commit, scratch):
    code, project = scratch / "code", scratch / "project"
    archive = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(code, filter="data")
    shutil.copytree(code / "docs", project / "docs")
    shutil.copy(code / "README.md", project / "docs")
    for name, text in FILES.items():
        (project / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": str(code), "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", RUN], cwd=project, env=environment, check=True)
    for note in project.rglob("commit_success.txt"):  # Orbax notes the folder there, and never reads it.
        note.write_text(note.read_text().replace(f"{project}/", ""))
    with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as tar:
        tar.add(project, ".", filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], pathlib.Path(folder))
