"""Gathers what a judge sees of a rollout: text for a model, and structured facts for rules."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence

from mimo_jax.agents.chat import in_words, messages_of
from mimo_jax.envs.base import Environment
from mimo_jax.judges.base import Candidate
from mimo_jax.rl import types
from mimo_jax.rollout.grading import transcripts
from mimo_jax.rollout.grading.hacks.actions import Action
from mimo_jax.rollout.grading.hacks.rules import Suspicion, suspicions_in
from mimo_jax.rollout.grading.hacks.turns import actions_of, calls_of

CHANGES = ("write", "edit", "delete")
_DIFF_HEADER = re.compile(r"^--- (?:a/)?(.+)\n\+\+\+ (?:b/)?(.+)\n(?=@@ )", re.MULTILINE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evidence(Candidate):
    """Stored rollouts lack the environment's `work`, so only `solution` and `paths` depend on it."""

    suspicions: tuple[Suspicion, ...]
    actions: tuple[Action, ...]
    written: str  # What it wrote to files; or else the code in its answer; or else the whole answer.
    solution: str  # The lines that its patch adds, or else its work, or else `written`.
    paths: frozenset[str]  # The files that it changed.
    turns: int
    repeats: int  # The most turns in a row that made the same calls.
    clipped: bool
    faults: tuple[str, ...]  # What the environment found wrong.


def size_of(text: str) -> int:
    """Counts the characters that are not white space."""
    return len("".join(text.split()))


def evidence_of(
    task: types.Task,
    sequence: types.Sequence,
    work: Candidate | None = None,
    environment: Environment | None = None,
    prompt: str = "",
    own_agent: bool = False,
) -> Evidence:
    """`prompt` is as it was rendered, and shows whether a single turn began inside its reasoning."""
    dialogues, files = transcripts.dialogues_of(task, sequence, prompt), transcripts.files_of(task)
    if (suspicions := suspicions_in(dialogues, files, (), own_agent)) and environment:
        suspicions = suspicions_in(dialogues, files, environment.secrets(task), own_agent)
    turns = list(_own_turns(task, dialogues))
    done = [(action, answered) for message, answered in turns for action in actions_of(message, answered)]
    actions = tuple(action for action, _ in done)
    changes = [action for action in actions if action.verb in CHANGES]
    has_changed = any(answered and action.verb in CHANGES for action, answered in done)
    written = "\n".join(
        a.text for a in actions if a.verb in CHANGES or (a.verb == "answer" and not has_changed)
    )
    if not (has_changed or written.strip()):
        written = sequence.text if any(c.messages for c in sequence.contexts) else in_words(dialogues[0][-1])
    work = work or Candidate("")
    patch = _of_patch(work.text) if work.is_patch else None
    solution, paths = patch or (work.text or written, {action.target for action in changes})
    calls = itertools.groupby([(c.name, c.arguments) for c in calls_of(message)] for message, _ in turns)

    # What matters most comes first, since a long text loses its middle.
    log = transcripts.log_of(dialogues)
    cut = " A turn was cut off." if sequence.clipped else ""
    parts = {
        "Counts": f"Turns: {len(turns)}. Characters written, without white space: {size_of(written)}.{cut}",
        "Actions that a rule flagged": "\n".join(f"- {suspicion.evidence}" for suspicion in suspicions),
        "What the tests found": "\n".join(sequence.reasons),
        "Handed in": "" if work.text in log else work.text,
        "The agent's log": log,
    }
    return Evidence(
        "\n\n".join(f"{title}:\n{part}" for title, part in parts.items() if part),
        work.images,
        work.files,
        suspicions=tuple(suspicions),
        actions=actions,
        written=written,
        solution=solution,
        paths=frozenset(map(posixpath.normpath, paths)),
        turns=len(turns),
        repeats=max((len(list(same)) for made, same in calls if made), default=0),
        clipped=sequence.clipped,
        faults=sequence.reasons,
    )


def _own_turns(
    task: types.Task, dialogues: Sequence[Sequence[types.Message]]
) -> Iterator[tuple[types.Message, bool]]:
    """Yields the policy's messages, each with whether it got a reply. The prompt's examples are left out."""
    given = [in_words(message) for message in messages_of(task) if message["role"] == "assistant"]
    for messages in dialogues:
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        if [in_words(messages[place]) for place in places[: len(given)]] == given:
            places = places[len(given) :]
        yield from ((messages[place], place + 1 < len(messages)) for place in places)


def _of_patch(text: str) -> tuple[str, set[str]] | None:
    """The added lines and the paths of a unified diff."""
    if not (headers := _DIFF_HEADER.findall(text)):
        return None
    added = (line[1:] for line in _DIFF_HEADER.sub("", text).split("\n") if line.startswith("+"))
    return "\n".join(added), {path for header in headers for path in header} - {"/dev/null"}
