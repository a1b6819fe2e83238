"""`serve`: checks the settings, loads the model, compiles, and starts the server (docs/serving.md)."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mimo_jax import progress, runtime
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.device_memory import REMEDIES
from mimo_jax.errors import UserError, require_at_least
from mimo_jax.limits import require_counts
from mimo_jax.loaded.stored import DTYPE, Draft, load_for_sampling
from mimo_jax.plugins import require_extra
from mimo_jax.serving import PACKAGES
from mimo_jax.serving.access import Access

if TYPE_CHECKING:
    from mimo_jax.serving.server import Server

KEY_VARIABLE = "MIMO_JAX_API_KEY"
_CONTEXT_TOKENS = 4096
_BODY_BYTES, _BODY_BYTES_WITH_MEDIA = 4 << 20, 32 << 20
_SPARE_CONNECTIONS = 512  # Beyond one for each completion that may run or wait.
_CACHED_CONTEXTS = 4  # How many of the longest the pool of pages holds by default.


def serve(
    model: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str | None = None,
    api_key: str | None = None,
    slots: int = 32,
    max_queue: int = 256,
    max_body_bytes: int | None = None,
    max_media: int = 64,
    media_folder: str | os.PathLike[str] | None = None,
    media_hosts: Sequence[str] = (),
    context_tokens: int | None = None,
    cache_tokens: int | None = None,
    draft: Draft = False,
    draft_fp8: bool = False,
    dtype: str = DTYPE,
) -> "Server":
    """Serves OpenAI's and Anthropic's APIs in the background, and returns once it can answer.

    Args:
      model: A hub id, a Hugging Face folder, a workdir or `DIR@STEP`.
      host: The address to listen on.
      port: 0 takes any free one; the result's `url` says which.
      name: What clients call the model. By default, `model` as it is given.
      api_key: By default `MIMO_JAX_API_KEY`. With neither, no key is asked for.
      slots: The completions that decode together. `max_queue` more may wait.
      max_body_bytes: By default 4 MiB, or 32 for a model that sees or hears.
      max_media: The images, sounds and videos of one request.
      media_folder: Requests may name the files in it. By default they may name none.
      media_hosts: Requests may name URLs of these, each HOST or HOST:PORT. By default nothing is fetched.
      context_tokens: The limit on a prompt and its completion together.
      cache_tokens: The size of the pool of pages.
      draft, draft_fp8, dtype: As for `sample`.

    Returns:
      The running server. It has a `url`, and stops on `close()` or at the end of a `with` block.

    Raises:
      UserError: If the `serve` extra is missing, the port is taken, or the model cannot be loaded.
    """
    require_extra("serve", "serve", *PACKAGES)
    from mimo_jax.serving.app import Endpoint
    from mimo_jax.serving.driver import Driver
    from mimo_jax.serving.jobs import ServedModel
    from mimo_jax.serving.server import Server, listen

    require_at_least(1, max_body_bytes=max_body_bytes)
    require_counts(1, slots=slots, context_tokens=context_tokens, cache_tokens=cache_tokens)
    require_counts(0, max_queue=max_queue, max_media=max_media)
    access = Access.of(media_folder, media_hosts)
    api_key = _checked_key(os.environ.get(KEY_VARIABLE) if api_key is None else api_key)
    runtime.start()
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(listen(host, port))  # First: loading can take minutes.
        source = open_model(model)
        if source.card.tokenizer is None:
            raise UserError(f"{model} has no tokenizer.json, which serving needs")
        longest = _context_tokens(context_tokens, source.card.config.max_positions)
        if cache_tokens is None:
            cache_tokens = _CACHED_CONTEXTS * max(longest, _CONTEXT_TOKENS)
        sizes = {"cache_tokens": cache_tokens, "min_slots": 1}
        engine = load_for_sampling(
            source, dtype, draft, slots, longest - 1, 1, draft_fp8, REMEDIES["serve"], **sizes
        ).engine
        engine.warm_up()
        served = ServedModel(
            name or os.fspath(model), source.card, longest, slots + max_queue, max_media, access
        )
        if max_body_bytes is None:
            max_body_bytes = _BODY_BYTES_WITH_MEDIA if any(source.card.tokenizer.encoders) else _BODY_BYTES
        driver = Driver(engine, slots + max_queue)
        endpoint = Endpoint(served, driver, api_key, max_body_bytes)
        server = Server(endpoint, driver, listener, slots + max_queue + _SPARE_CONNECTIONS)
        on_failure.pop_all()
    progress.say(f"Serving {served.name!r}, with contexts of up to {longest} tokens")
    if not (server.is_local or api_key):
        progress.say(
            f"Anyone who can reach port {server.port} can use it: set {KEY_VARIABLE} to ask for a key"
        )
    return server


def _checked_key(key: str | None) -> str | None:
    """An empty key is refused: it is usually an unset shell variable, and must not open the server."""
    if key is not None and not re.fullmatch("[!-~]+", key := key.strip()):
        raise UserError(
            f"the API key (--api_key or {KEY_VARIABLE}) must be ASCII, not empty, and without spaces"
        )
    return key


def _context_tokens(asked: int | None, positions: int) -> int:
    if asked is not None and not 2 <= asked <= positions:
        raise UserError(f"context_tokens must be from 2 to the model's {positions} positions; got {asked}")
    return asked or min(positions, _CONTEXT_TOKENS)
