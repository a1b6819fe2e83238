"""Turns a validated request body into the engine's requests, and decoders for their tokens."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterable, Iterator

from mimo_jax.checkpoint.huggingface.card import ModelCard
from mimo_jax.data.chat_format import ChatFormat, ChatPrompt, Conversation
from mimo_jax.data.media.placeholders import KEY
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Segment
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.serving.access import Access
from mimo_jax.serving.attachments import Attachments, TooManyTokens
from mimo_jax.serving.bodies import Body, ChatBody, CompletionBody
from mimo_jax.serving.choices import Choice, Reading
from mimo_jax.serving.decoding import prepare
from mimo_jax.serving.errors import ApiError, invalid, invalid_messages
from mimo_jax.serving.wire import ChatJob, Job

_COMPLETION_TOKENS = 16  # The API's default.
_GREEDY_BELOW = 1e-6


@dataclasses.dataclass
class ServedModel:
    """`max_tokens` limits a prompt and its completion together; `max_choices`, a body's prompts × n."""

    name: str
    card: ModelCard
    max_tokens: int
    max_choices: int
    max_media: int
    access: Access

    def __post_init__(self) -> None:
        assert self.card.tokenizer is not None
        self._tokenizer: Tokenizer = self.card.tokenizer
        self.format = ChatFormat(self._tokenizer)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"The model {name!r:.200} is not served here; {self.name!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    def completion(self, body: CompletionBody) -> Job:
        self._check(body, len(body.prompt))
        prompts = map(self._prompt_tokens, body.prompt)  # Lazily: the first that is too long ends the work.
        requests = self._requests(body, prompts, "prompt", body.max_tokens, _COMPLETION_TOKENS, body.logprobs)
        reading = self._reading(body)
        choices = [Choice(reading) for _ in range(len(requests) * body.n)]
        return Job(self.name, body, requests, choices, body.logprobs is not None)

    def count(self, body: ChatBody) -> int:
        """The prompt's tokens, even if they pass the context, unless it is far too long to encode."""
        with self._refusing():
            return len(self._encoded(body)[2].tokens)

    def chat(self, body: ChatBody) -> Job:
        needed = None if body.SHRINKS_TO_FIT else body.asked
        with self._refusing():
            conversation, prompt, turn = self._encoded(body)
            most = body.asked or self.max_tokens
            (request,) = self._requests(
                body, [turn.tokens.tolist()], "messages", needed, most, body.top_logprobs
            )
            prepare(turn.media, self._tokenizer.encoders)  # Only now that they are known to fit.
        requests = [dataclasses.replace(request, media=turn.media)]

        # With tools, every special token is spelt out: an argument may hold one.
        reading = self._reading(body, shows_all=bool(prompt.schemas))
        opens_text = not (prompt.opening or conversation.continues)
        reading = dataclasses.replace(reading, opens_text=opens_text, one_call=body.one_call)
        choices = [Choice(reading, prompt.parser()) for _ in range(body.n)]
        return ChatJob(self.name, body, requests, choices, body.logprobs)

    def _encoded(self, body: ChatBody) -> tuple[Conversation, ChatPrompt, Segment]:
        self._check(body, 1)
        if not self._tokenizer.has_chat_template:
            raise invalid("messages", "this model has no chat template; use /v1/completions")
        attachments = Attachments(self._tokenizer.encoders, self.max_media, self.max_tokens, self.access)
        conversation = body.conversation(self.format, attachments)
        self._check_characters(conversation.characters, "messages")
        prompt = self.format.prompt(conversation)
        self._check_characters(len(KEY.sub("", "".join(prompt.pieces))), "messages")
        return conversation, prompt, self._tokenizer.encode_turn(prompt.pieces, conversation.messages)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except TooManyTokens as error:
            raise self._too_long("messages", str(error)) from error
        except UserError as error:
            raise invalid_messages(error) from error

    def _prompt_tokens(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            self._check_characters(len(prompt), "prompt")
            return self._tokenizer.encode_prompts([prompt])[0]
        if not all(0 <= id < self.card.config.vocab_size for id in prompt):
            raise invalid("prompt", f"token ids must be from 0 to {self.card.config.vocab_size - 1}")
        return prompt

    def _check(self, body: Body, prompts: int) -> None:
        self.check_name(body.model)
        if prompts * body.n > self.max_choices:
            raise invalid(
                "n", f"a request may ask for {self.max_choices} completions in all, not {prompts * body.n}"
            )

    def _check_characters(self, characters: int, param: str) -> None:
        """Refuses what is far too long, without the time that encoding it would take."""
        if (least := characters // self._tokenizer.longest_token) >= self.max_tokens:
            raise self._too_long(param, f"the prompt has at least {least} tokens")

    def _too_long(self, param: str, problem: str) -> ApiError:
        limit = f"This server's maximum context length is {self.max_tokens} tokens"
        return ApiError(400, f"{limit}, but {problem}", param, "context_length_exceeded")

    def _requests(
        self,
        body: Body,
        prompts: Iterable[list[int]],
        param: str,
        asked: int | None,
        default: int,
        alternatives: int | None,
    ) -> list[Request]:
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        temperature = body.temperature if body.temperature >= _GREEDY_BELOW else 0.0
        top_p, top_k = (body.top_p, max(body.top_k, 0)) if body.top_p else (1.0, 1)
        requests = []
        for index, tokens in enumerate(prompts):
            if not tokens:
                raise invalid(param, "the prompt is empty")
            if (room := self.max_tokens - len(tokens)) < (asked or 1):
                problem = f"the prompt has {len(tokens)} tokens, and the completion may have {asked or 1}"
                raise self._too_long(param, problem)
            sampling = Sampling(asked or min(default, room), temperature, top_p, top_k)
            request = Request(tokens, sampling, body.n, (seed, index), replay=False, keep=True)
            requests.append(dataclasses.replace(request, alternatives=alternatives or 0))
        return requests

    def _reading(self, body: Body, shows_all: bool = False) -> Reading:
        """Returns how to decode tokens. Special tokens are hidden, unless a stop string contains them."""
        texts, ids = self._tokenizer.special_tokens, () if shows_all else self._tokenizer.hidden_tokens
        hidden = frozenset(id for id in ids if not any(texts[id] in stop for stop in body.stop))
        return Reading(self._tokenizer, hidden, tuple(body.stop))
