"""The `endpoint` judge: a model behind an OpenAI-compatible URL, which reasons and then rules in JSON."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mimo_jax.agents.client import ChatClient
from mimo_jax.judges import prompts
from mimo_jax.judges.cache import Ruling
from mimo_jax.judges.config import JudgeConfig
from mimo_jax.judges.model import ModelJudge
from mimo_jax.sandbox.base import Sandboxes

_BEST = 10


class EndpointJudge(ModelJudge):
    def __init__(self, config: JudgeConfig, sandboxes: Sandboxes) -> None:
        super().__init__(config, sandboxes)
        self._client = self.connect()  # A missing key or package is refused before any rollout.

    def connect(self) -> ChatClient:
        return ChatClient(self.config.endpoint(self.config.url or ""))

    def rule_on_criteria(self, case: prompts.Case, characters: int) -> Ruling:
        question = "Decide whether each of these statements is true of the work."
        return self._ask(case, characters, question, _numbered(case.criteria, _TRUTH))

    def rule_on_candidates(self, case: prompts.Case, characters: int) -> Ruling:
        question = (
            f"Compare the candidates, whose order is random. Give each a score from 0 to {_BEST}, and equal"
            " scores where there is no clear difference. These statements are true of a good one."
        )
        return self._ask(case, characters, question, _numbered(case.candidates, _scale("<score>", 0, _BEST)))

    def rule_on_ratings(self, case: prompts.Case, characters: int) -> Ruling:
        numbers = [str(place + 1) for place in case.rated]
        question = (
            f"The candidates' order is random. These passed the tests: {', '.join(numbers)}. Any others"
            " failed, and are shown for contrast. Compare them all, then rate each that passed on the"
            " statements below, where s1 is the first. A score runs from 1 (not at all) to 5 (fully); give"
            " equal scores where there is no clear difference. Answer true only on clear evidence."
        )
        scale = _scale("<1 to 5>", 1, 5)
        row = {f"s{number}": scale if graded else _TRUTH for number, graded in enumerate(case.graded, 1)}
        return self._ask(case, characters, question, dict.fromkeys(numbers, _object(row)))

    def _ask(
        self, case: prompts.Case, characters: int, question: str, blanks: Mapping[str, "_Blank"]
    ) -> Ruling:
        whole = _object(blanks)
        form = f'{{"tag": "{case.tag}", {whole.form[1:]}'

        def ruling(reply: Any) -> Ruling:
            # Without the tag, a ruling that the model only quoted from a candidate would count.
            if not (isinstance(reply, dict) and reply.get("tag") == case.tag):
                raise ValueError(f"it must have the form {form}")
            # A model may rate the failures too, which does no harm.
            most = len(case.candidates) if case.rated else len(blanks)
            if not set(blanks) <= set(filter(str.isdigit, reply)) <= {str(n + 1) for n in range(most)}:
                keys = ", ".join(blanks) if case.rated else f"1 to {most}"
                raise ValueError(f"it must have the keys {keys}, as in {form}")
            return whole.read(reply)

        question += f"\n{prompts.numbered(case.criteria)}\n\nReason briefly, then end with this JSON:\n{form}"
        messages = prompts.messages(case, question, characters, self.config.images)
        return ruling(self.client.reply_json(messages, ruling))


class _Blank(NamedTuple):
    """A part of the JSON that the model fills in."""

    form: str
    read: Callable[[Any], Ruling]  # Raises ValueError.


def _numbered(items: Sequence[Any], blank: _Blank) -> dict[str, _Blank]:
    return {str(number): blank for number in range(1, len(items) + 1)}


def _object(blanks: Mapping[str, _Blank]) -> _Blank:
    form = "{" + ", ".join(f'"{key}": {blank.form}' for key, blank in blanks.items()) + "}"

    def read(value: Any) -> Ruling:
        if not (isinstance(value, dict) and value.keys() >= blanks.keys()):
            raise ValueError(f"{value!r:.40} does not have the form {form}")
        return tuple(number for key, blank in blanks.items() for number in blank.read(value[key]))

    return _Blank(form, read)


def _scale(form: str, worst: int, best: int) -> _Blank:
    def read(value: Any) -> Ruling:
        if type(value) not in (int, float) or not worst <= value <= best:
            raise ValueError(f"{value!r:.40} is not a score from {worst} to {best}")
        return ((value - worst) / (best - worst),)

    return _Blank(form, read)


def _truth(value: Any) -> Ruling:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r:.40} is neither true nor false")
    return (float(value),)


_TRUTH = _Blank("<true or false>", _truth)
