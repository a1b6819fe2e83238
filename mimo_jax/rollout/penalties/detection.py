"""Runs the penalties' rules on finished rollouts, and marks the turns at fault for `strategies`."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

from mimo_jax.agents import patience
from mimo_jax.agents.call_formats import Attempt
from mimo_jax.agents.session import Session, Terms
from mimo_jax.agents.threads import THREADS, Stalled, on_thread
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import InfrastructureError, UserError, require_plain_names
from mimo_jax.judges.base import Judge
from mimo_jax.rl import types
from mimo_jax.rollout.grading.transcripts import dialogues_of
from mimo_jax.rollout.penalties import rules
from mimo_jax.rollout.penalties.config import EARLIER, SIBLING, Penalties, PenaltyConfig, effects
from mimo_jax.rollout.penalties.rules import Passage, Said


class _Penalty(NamedTuple):
    name: str
    config: PenaltyConfig
    spec: str
    rule: rules.Rule


@dataclasses.dataclass
class _Finding:
    """What one rule found in one rollout."""

    fired: bool = False
    turns: list[int] = dataclasses.field(default_factory=list)  # The indices of the turns at fault.
    complete: bool = True  # Whether the rule answered for every part of the rollout.
    excused: bool = False  # Whether a missing answer was the infrastructure's fault.


class Detector:
    def __init__(self, penalties: Penalties, judge: Judge, stall_seconds: float) -> None:
        # Rules get half the time limit, so that a slow one times out before its whole group does.
        self._seconds, self._effects, self._penalties = stall_seconds / 2, effects(penalties), []
        given = {name: config for name, config in penalties.items() if config is not None}
        require_plain_names("penalties", given)
        for name, config in given.items():
            spec = (config.rule or name).strip()
            rule = rules.load_rule(spec, config, judge, f"penalties.{name}")
            self._penalties.append(_Penalty(name, config, spec, rule))
        self.active = bool(self._penalties)
        self.specs = [penalty.spec for penalty in self._penalties]  # These may name the user's code.

    def session(self, terms: Terms, seed: tuple[int, ...], member: int) -> Session:
        """Returns the session of a training rollout, which records its turns if any rule needs them."""
        if not self.active:
            return Session(terms, seed, member)
        stops = [penalty for penalty in self._penalties if penalty.config.stops]
        return _Watched(terms, seed, member, stops, self._seconds)

    def mark(
        self, sample: types.Sample, sessions: Sequence[Session] | None, tokenizer: Tokenizer
    ) -> types.Sample:
        """Returns the group with each turn's hits. It may block. Single turns have no `sessions`."""
        watched = [s for s in sessions or () if isinstance(s, _Watched)]
        if watched:
            rollouts = [session.rollout(s) for session, s in zip(watched, sample.sequences, strict=True)]
        else:
            rollouts = [_single_turn(sample, sequence, tokenizer) for sequence in sample.sequences]
        findings = self._findings(rollouts, watched)
        scores = dict(sample.scores)
        for penalty in (each for each in self._penalties if rules.blocks(each.spec)):
            own = findings[penalty.name]
            scores[f"penalty/{penalty.name}/unjudged"] = sum(not each.complete for each in own) / len(own)
            if penalty.config.action != "monitor":
                _blame_stalls(own, sample.sequences)
        sequences = tuple(
            self._marked(sequence, member, findings) for member, sequence in enumerate(sample.sequences)
        )
        for name, own in findings.items():
            scores[f"penalty/{name}/hit_rate"] = sum(finding.fired for finding in own) / len(own)
        return dataclasses.replace(sample, sequences=sequences, scores=scores)

    def _findings(self, rollouts: list[Passage], watched: list["_Watched"]) -> dict[str, list[_Finding]]:
        """Runs every rule. Returns the findings by penalty, and then by rollout."""
        findings, blocking, deadline = {}, [], time.monotonic() + self._seconds
        for penalty in self._penalties:
            if penalty.config.stops and watched:
                findings[penalty.name] = [session.finding(penalty.name) for session in watched]
                continue
            findings[penalty.name] = [_Finding(complete=False) for _ in rollouts]
            for rollout, finding in zip(rollouts, findings[penalty.name], strict=True):
                if rules.blocks(penalty.spec):
                    blocking.append((penalty, rollout, finding))
                else:
                    _examine(penalty, rollout, finding, float("inf"))
        with patience.starting() as given_up:
            works = [THREADS.submit(_examine, *each, deadline) for each in blocking]
        done = futures.wait(works, max(deadline - time.monotonic(), 0)).done
        given_up.set()
        for work in done:
            work.result()
        # The findings are copied, since a rule that has timed out may still write to them.
        return {
            name: [dataclasses.replace(finding, turns=list(finding.turns)) for finding in own]
            for name, own in findings.items()
        }

    def _marked(
        self, sequence: types.Sequence, member: int, findings: dict[str, list[_Finding]]
    ) -> types.Sequence:
        hits: list[list[str]] = [[] for _ in sequence.turns]
        reward = sequence.reward
        for penalty in self._penalties:
            for place, hit in _hits(penalty, sequence.turns, member, findings[penalty.name]):
                hits[place].append(hit)
            if penalty.config.stops and findings[penalty.name][member].fired and not sequence.failure:
                reward = min(reward or 0.0, 0.0)  # An offence must not lift a reward that is below 0.
        turns = []
        for turn, own in zip(sequence.turns, hits, strict=True):
            masked = any(self._effects[hit].action == "mask" for hit in own)
            turns.append(dataclasses.replace(turn, hits=tuple(own), masked=masked))
        sequence = dataclasses.replace(sequence, reward=reward, turns=tuple(turns))
        for penalty in self._penalties:
            acts = rules.blocks(penalty.spec) and penalty.config.action != "monitor"
            if acts and not (findings[penalty.name][member].complete or sequence.failure):
                return sequence.failed(f"the penalty {penalty.name} got no ruling")
        return sequence


def _examine(penalty: _Penalty, rollout: Passage, finding: _Finding, deadline: float) -> None:
    """Fills in `finding`. A rule that fails is asked no more about this rollout."""
    unit: Callable[[int], int] = {
        "segment": lambda place: place,
        "context": lambda place: rollout.turns[place].context,
        "sequence": lambda place: 0,
    }[penalty.config.scope]
    units = [list(places) for _, places in itertools.groupby(range(len(rollout.turns)), unit)]
    if not units and penalty.spec == "infrastructure":  # It may have failed before its first turn.
        units = [[]]
    for places in units:
        if time.monotonic() > deadline:
            return
        try:
            if penalty.rule(dataclasses.replace(rollout, turns=[rollout.turns[i] for i in places])):
                finding.fired = True
                finding.turns += places
        except InfrastructureError:
            finding.excused = time.monotonic() < deadline
            return
    finding.complete = True


def _blame_stalls(group: Sequence[_Finding], sequences: Sequence[types.Sequence]) -> None:
    """Counts time-outs as hits if the rule finished on another rollout, since their text caused them."""
    if any(finding.complete for finding in group):
        for finding, sequence in zip(group, sequences, strict=True):
            if not (finding.complete or finding.excused):
                finding.turns = finding.turns if finding.fired else [*range(len(sequence.turns))]
                finding.fired = finding.complete = True


def _hits(
    penalty: _Penalty, turns: Sequence[types.Turn], member: int, group: Sequence[_Finding]
) -> Iterator[tuple[int, str]]:
    """Yields the index of each turn of this rollout that the penalty acts on, with the hit's name."""
    finding, level = group[member], penalty.config.level or penalty.config.scope
    at_fault, contexts = set(finding.turns), {turns[place].context for place in finding.turns}
    in_group = any(each.fired for each in group)
    for place, turn in enumerate(turns):
        covered = {
            "segment": place in at_fault,
            "context": turn.context in contexts,
            "sequence": finding.fired,
            "sample": in_group,
        }
        if not penalty.config.stops:
            if covered[level]:
                yield place, penalty.name
        elif finding.fired:
            suffix = "" if covered["segment"] else EARLIER if covered["context"] else SIBLING
            yield place, penalty.name + suffix


def _single_turn(sample: types.Sample, sequence: types.Sequence, tokenizer: Tokenizer) -> Passage:
    (segment,), task = sequence.generated, sample.task
    (messages,), whole = dialogues_of(task, sequence, sample.prompt), segment.finish == "stop"
    said = Said(0, segment.tokens[: -1 if whole else None], whole, len(messages), Attempt(), tokenizer)
    return Passage(task, [said], [messages], sequence.reward, sequence.failure)


class _Watched(Session):
    """A session that records each turn for the rules, and halts when an early stop's rule fires."""

    def __init__(
        self, terms: Terms, seed: tuple[int, ...], member: int, stops: Sequence[_Penalty], seconds: float
    ) -> None:
        super().__init__(terms, seed, member)
        self._task, self._stops, self._seconds = terms.task, stops, seconds
        self._said: list[Said] = []  # In the order of time.
        self._trigger: tuple[str, Said] | None = None
        self._unanswered = {penalty.name: 0 for penalty in stops}  # Rulings asked for, and not given.
        self._failed: dict[str, bool] = {}  # By penalty, whether the infrastructure was at fault.
        self._mistake: UserError | None = None

    async def review(self, branch: int, attempt: Callable[[], Attempt]) -> None:
        context = self.dialogues.contexts[branch]
        tokens = context.segments[-1].tokens
        whole = int(tokens[-1]) in self.terms.stop_tokens
        tokens = tokens[: -1 if whole else None]
        said = Said(branch, tokens, whole, len(context.messages), attempt(), self.terms.tokenizer)
        self._said.append(said)
        so_far, dialogues = list(self._said), self._dialogues()
        own = [turn for turn in so_far if turn.context == branch]
        scopes = {"segment": [said], "context": own, "sequence": so_far}
        for penalty in self._stops:
            passage = Passage(self._task, scopes[penalty.config.scope], dialogues)
            fired = not self.halted and await self._fires(penalty, passage)
            if fired and not self.halted:  # Another turn may have halted it meanwhile.
                self._trigger, self.halted = (penalty.name, said), True

    async def _fires(self, penalty: _Penalty, passage: Passage) -> bool:
        if penalty.name in self._failed:
            return False
        self._unanswered[penalty.name] += 1
        try:
            fired = await on_thread(self._seconds, "a penalty's rule", penalty.rule, passage)
        except InfrastructureError as error:
            self._failed[penalty.name] = not isinstance(error, Stalled)
            return False
        except UserError as error:  # Raised here, it would reach the user's agent, and not the user.
            self._mistake, self.halted = error, True
            return False
        self._unanswered[penalty.name] -= 1
        return fired

    def rollout(self, sequence: types.Sequence) -> Passage:
        """Returns the finished rollout as the rules read it."""
        if self._mistake:
            raise self._mistake
        return Passage(self._task, self._by_context(), self._dialogues(), sequence.reward, sequence.failure)

    def finding(self, name: str) -> _Finding:
        trigger = self._trigger[1] if self._trigger and self._trigger[0] == name else None
        places = [place for place, said in enumerate(self._by_context()) if said is trigger]
        return _Finding(bool(places), places, not self._unanswered[name], self._failed.get(name, False))

    def _by_context(self) -> list[Said]:
        """Returns the turns in the order of `Sequence.turns`."""
        return sorted(self._said, key=lambda said: said.context)

    def _dialogues(self) -> list[Sequence[types.Message]]:
        return [context.messages for context in self.dialogues.contexts]
