"""An environment whose rows say what is wrong with them, and a scripted judge."""

import collections
import contextlib
import json
import re
import threading

from mimo_jax.envs.base import Environment, Episode, Solution, Verdict
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox.base import Spec

ENV = f"{__file__}:Toy"


def row(name, **more):
    return {"id": name, "prompt": f"Give the word of {name}.", "word": "right", "reference": "right"} | more


class Toy(Environment):
    """The reply must end with the row's word; or, if the row has `files`, word.txt must hold it."""

    generators = {"words": lambda split: [row(f"{split}{n}") for n in range(3)]}  # noqa: RUF012

    def __init__(self, sandboxes, judge, full=1.0):
        super().__init__(sandboxes, judge)
        self.full, self.runs, self.second_done = full, collections.Counter(), threading.Event()

    def task(self, row):
        if row.get("word") is None:
            raise UserError(f"{row.origin} has no word")
        return super().task(row)

    @contextlib.contextmanager
    def start(self, task):
        given = task.columns
        self.runs[task.origin] += 1
        if failure := {"infrastructure": InfrastructureError, "bug": KeyError}.get(given.get("fault")):
            raise failure("broken")
        if given.get("fault") == "waits":
            assert self.second_done.wait(60)
        if given.get("fault") == "prints":
            print("noise")

        def verdict(text):
            right = text.endswith(given["word"]) != (self.runs[task.origin] == given.get("flips_at"))
            return Verdict(self.full * right, reasons=() if right else ("it is another word",))

        if "files" not in given:
            yield Episode(verdict)
        else:
            with self.sandboxes(Spec(given["files"], image=given.get("image"))) as workspace:
                yield Episode(lambda _: verdict(workspace.read("word.txt").decode()), workspace=workspace)
        self.second_done.set()

    def solution(self, task):
        if (word := task.columns.get("reference")) is None:
            return None
        if "files" in task.columns:
            return Solution("Done.", files={"word.txt": word})
        return Solution(word)

    def audit(self, task):
        return task.columns.get("audit", [])

    def secrets(self, task):
        return ["the secret is " + task.columns["word"]]


def is_for_judge(body):
    return body["messages"][0]["content"].startswith("You judge")


def ruling(body, holds):
    """A judge's reply, with `holds(the statement, the work)` for each statement."""
    text = body["messages"][-1]["content"]
    tag = re.search(r"<data-(\w+)>", text)[1]
    work, _, question = text.partition("The work:")[2].rpartition(f"</data-{tag}>")
    statements = re.findall(r"^(\d+)\. (.*)", question, re.MULTILINE)
    return json.dumps({"tag": tag} | {number: holds(statement, work) for number, statement in statements})
