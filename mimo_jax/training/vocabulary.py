"""The tokenizer of a model that starts from random weights."""

from collections.abc import Iterable, Iterator, Sequence

from mimo_jax.config.root import Config
from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.corpus import text_of
from mimo_jax.data.documents import read_pieces
from mimo_jax.data.media.items import Encoders
from mimo_jax.data.media.placeholders import special_tokens
from mimo_jax.data.new_tokenizers import MIN_VOCAB_SIZE
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.model.options import ModelOptions
from mimo_jax.rl.media import MARK
from mimo_jax.rl.types import Task
from mimo_jax.rollout.demonstrations import demonstrate
from mimo_jax.rollout.sources import Source
from mimo_jax.sizes import ceil_div
from mimo_jax.stages.base import Need

_STUDIED_TASKS = 128
_STUDIED_CHARACTERS = 1 << 27


def new_tokenizer(config: Config, sources: Sequence[tuple[Source, Sequence[Task]]]) -> Tokenizer:
    """Without an alphabet, trains a byte-pair tokenizer on the texts of pre-training.

    With one, merges are learnt from the first tasks, and from their demonstrations where SFT will have those.
    """
    assert config.model.architecture is not None
    specials = special_tokens(encoders := Encoders.of(config.model.architecture))
    if not config.model.alphabet:
        return _trained(config.texts, config.model.architecture.vocab_size, specials)
    plain, texts = Tokenizer.characters(config.model.alphabet, specials=specials), []
    plain.encoders = encoders
    if not config.model.merges:
        return plain
    for source, tasks in sources:
        studied, agents = tasks[: ceil_div(_STUDIED_TASKS, len(sources))], source.agents
        if agents and agents.environment and Need.ANSWERS in config.needs(source.config):
            assert plain.eos_id is not None
            contexts = demonstrate(agents, list(enumerate(studied)), ChatFormat(plain), plain, [plain.eos_id])
            texts += [plain.spell(context.tokens) for context in contexts]
        else:
            texts += [text for task in studied for text in task_texts(task, answer=True)]
    return Tokenizer.characters(config.model.alphabet, config.model.merges, texts, specials)


def _trained(texts: Sequence[tuple[str, str | None]], size: int, specials: list[str]) -> Tokenizer:
    """Trains byte pairs on an equally long beginning of each (text, column)."""
    if size < (least := MIN_VOCAB_SIZE + len(specials)):
        raise UserError(f"a trained tokenizer needs a model.architecture.vocab_size of at least {least}")

    def beginning(text: str, column: str | None) -> Iterator[str]:
        room = _STUDIED_CHARACTERS // len(texts)
        for piece in read_pieces(text, column):
            content = text_of(piece.content)[:room]
            yield content
            room -= len(content)
            if not room:
                return

    return Tokenizer.byte_pairs((part for pair in texts for part in beginning(*pair)), size, specials)


def check_alphabet(options: ModelOptions, texts: Iterable[tuple[str, str]]) -> None:
    """Refuses an (origin, text) pair with other characters: they would all become the same token."""
    if not options.alphabet or options.source or options.tokenizer:
        return
    for origin, text in texts:
        if unknown := set(text) - {*options.alphabet, MARK}:
            raise UserError(f"{origin} has the character {min(unknown)!r}; add it to model.alphabet")


def task_texts(task: Task, answer: bool) -> list[str]:
    turns = [task.prompt] if isinstance(task.prompt, str) else [turn["content"] for turn in task.prompt]
    if any(media.kind == "video" for media in task.media):
        turns.append("0123456789:")  # For the times of its slices.
    if not answer or (task.answer is None and not task.target):
        return turns
    return turns + ([turn["content"] for turn in task.target] or [str(task.answer)])
