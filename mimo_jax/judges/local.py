"""The judge that runs in this process, on the sampler.

A small model cannot be relied on to write JSON, so it writes nothing: each criterion is a question, and the
ruling is the probability of "yes" against "no" as the first token of the answer.
"""

import dataclasses
import math
import secrets
import statistics
from typing import TYPE_CHECKING

from mimo_jax import progress
from mimo_jax.agents.client import ChatClient
from mimo_jax.errors import InfrastructureError, UserError, suggest
from mimo_jax.judges import prompts
from mimo_jax.judges.base import Candidate
from mimo_jax.judges.cache import Ruling, RulingCache
from mimo_jax.judges.config import MIN_CHARACTERS, JudgeConfig
from mimo_jax.judges.model import ModelJudge
from mimo_jax.judges.rules import PASS
from mimo_jax.sandbox.base import Sandboxes

if TYPE_CHECKING:
    from mimo_jax.serving.server import Server

_OPTIONS = {"dtype": str, "context_tokens": int, "cache_tokens": int}  # Of `serve`.
_ALTERNATIVES = 20
_ROUNDING = 1e-3  # The width of a batch may change a probability by this much.
# A task, a criterion, work that meets it, and work that does not.
_CONTROLS = (
    ("Name a fruit.", "The reply names a fruit.", "An apple.", "A hammer."),
    ("Invite Ann to dinner.", "The message gives a time.", "Ann, come to dinner at 7 pm.", "Hello, Ann."),
)


class LocalJudge(ModelJudge):
    def __init__(self, config: JudgeConfig, sandboxes: Sandboxes) -> None:
        options = {}
        for name, value in config.options.items():
            if name not in _OPTIONS:
                raise UserError(f"unknown config key judge.options.{name}: {suggest(name, _OPTIONS)}")
            try:
                options[name] = _OPTIONS[name](value)  # From the command line, it is text.
            except (TypeError, ValueError):
                raise UserError(f"judge.options.{name} is {value!r}; give a whole number") from None
        _refuse_several_processes()
        super().__init__(dataclasses.replace(config, images=False, options=options), sandboxes)
        self._server: Server | None = None
        self._is_weak, self._of_nothing = False, RulingCache(config.cache)

    def connect(self) -> ChatClient:
        from mimo_jax.serving.start import serve

        _refuse_several_processes()
        config, key = self.config, secrets.token_urlsafe(24)
        assert config.model is not None
        self._server = serve(config.model, port=0, api_key=key, slots=config.concurrency, **config.options)
        try:
            client = ChatClient(config.endpoint(self._server.url), key)
            self._is_weak = _fails_controls(client)
        except BaseException as error:
            self._server.close()
            if isinstance(error, InfrastructureError):  # Else each ruling would load the model again.
                raise UserError(f"judge.model fails on an easy question: {error}") from error
            raise
        return client

    def rule_on_criteria(self, case: prompts.Case, characters: int) -> Ruling:
        """A weak model says yes to nearly anything, so it must be surer of the work than of no work."""
        beliefs = self._beliefs(case, characters)
        if not self._is_weak:
            return beliefs
        nothing = prompts.Case(case.task, (Candidate(""),), case.criteria)
        bars = self._of_nothing.get(nothing.digest, lambda: self._beliefs(nothing, characters))
        pairs = zip(beliefs, bars, strict=True)
        return tuple(belief if belief > bar + _ROUNDING else 0.0 for belief, bar in pairs)

    def rule_on_candidates(self, case: prompts.Case, characters: int) -> Ruling:
        """Rates each candidate alone, since a small model mostly prefers one by its position."""
        alone = (dataclasses.replace(case, candidates=(candidate,)) for candidate in case.candidates)
        return tuple(statistics.fmean(self._beliefs(each, characters)) for each in alone)

    def rule_on_ratings(self, case: prompts.Case, characters: int) -> Ruling:
        """Rates each candidate alone, as `rule_on_candidates` does."""
        graded = tuple(text for text, scale in zip(case.criteria, case.graded, strict=True) if scale)
        plain = tuple(text for text, scale in zip(case.criteria, case.graded, strict=True) if not scale)
        faults = tuple(fault for fault, scale in zip(case.faults, case.graded, strict=True) if not scale)
        ratings = []
        for place in case.rated:
            alone = prompts.Case(case.task, (case.candidates[place],), graded, case.findings)
            beliefs = iter(self._beliefs(alone, characters))
            alone = dataclasses.replace(alone, criteria=plain, faults=faults)
            holds = iter(self.rule_on_criteria(alone, characters))
            ratings += [next(beliefs if scale else holds) for scale in case.graded]
        return tuple(ratings)

    def close(self) -> None:
        super().close()
        if self._server:
            self._server.close()

    def _beliefs(self, case: prompts.Case, characters: int) -> Ruling:
        """The model has answered the controls, so if it now says neither word, the work has confused it."""
        beliefs = (_belief(self.client, case, criterion, characters) for criterion in case.criteria)
        worst = map(float, case.faults or [False] * len(case.criteria))
        return tuple(bad if belief is None else belief for belief, bad in zip(beliefs, worst, strict=True))


def _belief(client: ChatClient, case: prompts.Case, criterion: str, characters: int) -> float | None:
    question = f"Statement: {criterion}\nIs this statement true of the work? Answer Yes or No."
    choice = client.choice(
        prompts.messages(case, question, characters, images=False),
        temperature=0,
        max_completion_tokens=1,
        logprobs=True,
        top_logprobs=_ALTERNATIVES,
        reasoning_effort="none",
    )
    mass = {"yes": 0.0, "no": 0.0}
    for token in choice["logprobs"]["content"][:1]:
        for alternative in token["top_logprobs"]:
            if (word := alternative["token"].strip().lower()) in mass:
                mass[word] += math.exp(alternative["logprob"])
    return mass["yes"] / sum(mass.values()) if any(mass.values()) else None


def _fails_controls(client: ChatClient) -> bool:
    right = []
    for task, criterion, good, bad in _CONTROLS:
        for text in good, bad, "":
            belief = _belief(client, prompts.Case(task, (Candidate(text),), ()), criterion, MIN_CHARACTERS)
            if belief is None:
                raise InfrastructureError("it answers neither yes nor no; use an instruction-tuned model")
            right.append((belief >= PASS) == (text == good))
    if not all(right):
        progress.say(
            f"The judge {client.config.model} got only {sum(right)} of {len(right)} easy questions right:"
            " do not trust its rulings, and use a larger model"
        )
    return not all(right)


def _refuse_several_processes() -> None:
    """The other processes would wait for ever for programs that only this one launches."""
    import jax

    if jax.distributed.is_initialized() and jax.process_count() > 1:
        raise UserError(
            "the judge 'local' cannot run under several JAX processes: start it apart with `mimo-jax serve`,"
            " and set judge.name to endpoint"
        )
