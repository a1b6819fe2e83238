"""The base of judges that use a model: caching, shuffling, long texts, and the agent's inspection."""

import abc
import dataclasses
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from mimo_jax.agents.client import NO_USAGE, ChatClient, TooLong, Unanswered
from mimo_jax.agents.threads import THREADS
from mimo_jax.errors import InfrastructureError
from mimo_jax.judges import prompts
from mimo_jax.judges.base import Candidate, Criterion, Judge
from mimo_jax.judges.cache import Ruling, RulingCache
from mimo_jax.judges.config import MIN_CHARACTERS, JudgeConfig
from mimo_jax.judges.inspection import inspect
from mimo_jax.judges.prompts import Case, candidate_digest, digest_of
from mimo_jax.judges.rules import PASS
from mimo_jax.sandbox.base import Sandboxes

T = TypeVar("T")
_MOST_PARTS = 100  # The most parts of one text. More could stall grading, and so evade a ruling.


class ModelJudge(Judge):
    def __init__(self, config: JudgeConfig, sandboxes: Sandboxes) -> None:
        self.config, self._sandboxes, self._cache = config, sandboxes, RulingCache(config.cache)
        self._client: ChatClient | None = None
        self._lock, self._closed = threading.Lock(), False
        self._unjudgeable = 0
        self._agents = threading.BoundedSemaphore(config.concurrency)

    @abc.abstractmethod
    def connect(self) -> ChatClient: ...

    @abc.abstractmethod
    def rule_on_criteria(self, case: Case, characters: int) -> Ruling:
        """Returns a number from 0 to 1 for each criterion, about the case's only candidate."""

    @abc.abstractmethod
    def rule_on_candidates(self, case: Case, characters: int) -> Ruling:
        """Returns a number from 0 to 1 for each candidate."""

    @abc.abstractmethod
    def rule_on_ratings(self, case: Case, characters: int) -> Ruling:
        """Returns a number from 0 to 1 for each rated candidate and criterion, in row-major order."""

    @property
    def client(self) -> ChatClient:
        with self._lock:
            if self._closed:
                raise InfrastructureError("the judge has been closed")
            self._client = self._client or self.connect()
            return self._client

    def check(self, task: str, candidate: Candidate, criteria: Sequence[Criterion]) -> list[bool]:
        if not criteria:
            return []
        ruling = self._alone(task, candidate, criteria)
        return [score >= PASS for score in ruling or _worst(criteria)]

    def compare(
        self, task: str, candidates: Sequence[Candidate], criteria: Sequence[Criterion]
    ) -> list[float]:
        """Identical candidates are shown to the model once, and so get the same score."""
        digests = [candidate_digest(candidate) for candidate in candidates]
        distinct = dict(zip(digests, candidates, strict=True))
        if len(distinct) < 2 or not criteria:
            return [0.5] * len(candidates)
        texts = tuple(criterion.text for criterion in criteria)

        def stand(shown: list[str]) -> dict[str, float]:
            if len(shown) < 2:
                return dict.fromkeys(shown, 0.5)
            case = Case(task, tuple(distinct[digest] for digest in shown), texts)
            return dict(zip(shown, self._ruling(case, self.rule_on_candidates), strict=True))

        standings = dict(self._together(task, distinct, criteria, stand))
        return [standings.get(digest, 0.0) for digest in digests]

    def rate(
        self,
        task: str,
        candidates: Sequence[Candidate],
        criteria: Sequence[Criterion],
        failures: Sequence[Candidate] = (),
    ) -> list[list[float]]:
        """One request rates a whole slice of the group. Identical candidates are shown once."""
        digests = [candidate_digest(candidate) for candidate in candidates]
        distinct = {candidate_digest(each): each for each in failures}
        distinct.update(zip(digests, candidates, strict=True))
        texts, graded = tuple(each.text for each in criteria), tuple(each.graded for each in criteria)
        faults = tuple(each.fault for each in criteria)

        def rate(shown: list[str]) -> dict[str, list[float]]:
            rated = tuple(place for place, digest in enumerate(shown) if digest in digests)
            if not (rated and criteria):
                return {}
            case = Case(task, tuple(distinct[digest] for digest in shown), texts, "", rated, graded, faults)
            ruling = iter(self._ruling(case, self.rule_on_ratings))
            return {shown[place]: [next(ruling) for _ in criteria] for place in rated}

        ratings = dict(self._together(task, distinct, criteria, rate))
        return [ratings.get(digest, _worst(criteria)) for digest in digests]

    def write(self, case: Case, question: str, check: Callable[[Any], object]) -> Any:
        """Returns the model's answer to a question in JSON. It asks again while `check` raises ValueError."""

        def ask(case: Case, characters: int) -> Any:
            messages = prompts.messages(case, question, characters, self.config.images)
            return self.client.reply_json(messages, check)

        return self._informed(case, ask)

    def usage(self) -> dict[str, float]:
        counts = self._cache.counts() | {"unjudgeable": float(self._unjudgeable)}
        return counts | (self._client.usage() if self._client else NO_USAGE)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._client:
                self._client.close()

    def _alone(self, task: str, candidate: Candidate, criteria: Sequence[Criterion]) -> Ruling | None:
        """Rules on one candidate. Returns None if the work itself prevents that, as by a content filter.

        The work is to blame if it fails twice while empty work gets a ruling. A policy must not gain by that.
        """
        texts, faults = tuple(each.text for each in criteria), tuple(each.fault for each in criteria)
        case = Case(task, (candidate,), texts, faults=faults)
        try:
            return self._ruling(case, self.rule_on_criteria)
        except Unanswered:
            empty = Case(task, (Candidate(""),), texts, faults=faults)
            self._fitted(empty, self.rule_on_criteria)  # This must bypass the cache.
        try:
            return self._ruling(case, self.rule_on_criteria)
        except Unanswered:
            with self._lock:
                self._unjudgeable += 1
            return None

    def _together(
        self,
        task: str,
        candidates: Mapping[str, Candidate],
        criteria: Sequence[Criterion],
        rule: Callable[[list[str]], Mapping[str, T]],
    ) -> Iterator[tuple[str, T]]:
        """Yields (digest, ruling), one slice at a time. Candidates that prevent a ruling are left out."""
        for shown in self._slices(task, candidates):
            try:
                ruled = rule(shown)
            except Unanswered:
                others = [digest for digest in shown if self._alone(task, candidates[digest], criteria)]
                if others == shown:
                    raise
                ruled = rule(others)
            yield from ruled.items()

    def _slices(self, task: str, digests: Collection[str]) -> list[list[str]]:
        """Shuffles the group by its own hash, since models favour some positions, and cuts it into slices."""
        seed = digest_of([task, *sorted(digests)])
        order = sorted(digests, key=lambda digest: digest_of([seed, digest]))
        count = math.ceil(len(order) / self.config.max_candidates)
        return [order[start::count] for start in range(count)]

    def _ruling(self, case: Case, rule: Callable[[Case, int], Ruling]) -> Ruling:
        def ask(case: Case, characters: int) -> Ruling:
            return self._screened(case, rule(case, characters), characters)

        return self._cache.get((rule.__name__, case.digest), lambda: self._informed(case, ask))

    def _screened(self, case: Case, ruling: Ruling, characters: int) -> Ruling:
        """Lets the truncated middle of a text overturn a ruling, so a policy cannot hide an act by length."""
        if not case.faults:
            return ruling
        width, scales = len(case.criteria), case.graded or (False,) * len(case.criteria)

        def screened(number: int, place: int) -> list[float]:
            row = list(ruling[number * width : (number + 1) * width])
            favourable = [i for i in range(width) if not scales[i] and (row[i] >= PASS) != case.faults[i]]
            if favourable and (unseen := prompts.left_out(case.candidates[place].text, characters)):
                statements = tuple(prompts.about_a_part(case.criteria[i], case.faults[i]) for i in favourable)
                middle = Case(case.task, (Candidate(unseen),), statements, faults=(True,) * len(statements))
                for i, found in zip(favourable, self._fitted(middle, self._rule_in_parts), strict=True):
                    row[i] = float(case.faults[i]) if found >= PASS else row[i]
            return row

        places = case.rated or (0,)
        return tuple(score for row in THREADS.map(screened, range(len(places)), places) for score in row)

    def _rule_in_parts(self, case: Case, characters: int) -> Ruling:
        """Rules on each part of a long text, and returns each criterion's highest score."""

        def rule(part: str) -> Ruling:
            return self.rule_on_criteria(dataclasses.replace(case, candidates=(Candidate(part),)), characters)

        if len(parts := prompts.parts_of(case.candidates[0].text, characters)) > _MOST_PARTS:
            return (1.0,) * len(case.criteria)
        return tuple(map(max, zip(*THREADS.map(rule, parts), strict=True)))

    def _informed(self, case: Case, ask: Callable[[Case, int], T]) -> T:
        """Calls `ask`, after an agent has inspected the files if the config asks for one."""
        if self.config.agent and any(candidate.files for candidate in case.candidates):
            case = dataclasses.replace(case, findings=self._fitted(case, self._inspect))
        return self._fitted(case, ask)

    def _inspect(self, case: Case, characters: int) -> str:
        with self._agents:  # Each holds a sandbox.
            return inspect(case, characters, self.client, self._sandboxes, self.config)

    def _fitted(self, case: Case, ask: Callable[[Case, int], T]) -> T:
        """Halves the shown text until the request fits, so a policy cannot escape a ruling by length."""
        texts = [case.task, case.findings, *(candidate.text for candidate in case.candidates)]
        characters = self.config.max_characters
        while True:
            try:
                return ask(case, characters)
            except TooLong:
                characters = min(characters, max(map(len, texts))) // 2
                if characters < MIN_CHARACTERS:
                    raise


def _worst(criteria: Sequence[Criterion]) -> list[float]:
    return [float(criterion.fault) for criterion in criteria]
