"""Made-up evaluations."""

import json

from support import workdirs

from mimo_jax.report import evals


def answers(outcomes, name="", **fields):
    """`outcomes` has a word for each task, with a letter for each rollout: 1 passed, 0 did not, x failed."""
    rows = []
    for task, word in enumerate(outcomes.split()):
        for member, letter in enumerate(word.strip("-")):
            reward = None if letter == "x" else float(letter)
            row = {
                "set": name or None,
                "source": "main",
                "task": f"{name}t{task}",
                "prompt": f"question {name}{task}",
                "answer": f"reference {task}",
                "member": member,
                "completion": f"said {letter} to {name}{task}.",
                "reward": reward,
                "scores": {} if reward is None else {"number": reward},
                "passed": None if reward is None else reward >= 1,
                "finish": "stop",
                "failure": "the sandbox died" if reward is None else None,
            }
            rows.append(row | fields)
    return rows


def evaluated(path, evaluations, config=None, rows=()):
    """A workdir with these answers, by stage and step."""
    stored = workdirs.make_workdir(path, rows, config) / "config.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"stages": ["sft", "rl"]}))
    for (stage, step), own in evaluations.items():
        evals.write_answers(evals.eval_path(path, stage, step), own)
    return path
