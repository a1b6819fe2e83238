"""Real servers on loopback, for two tiny models of one shape, which therefore share their programs."""

import contextlib
import dataclasses
import itertools
import string

import jax
import numpy as np
import openai
import pytest
from support.chats import chat_tokenizer
from support.models import MIMO, random_params
from support.processes import wait_for

import mimo_jax
from mimo_jax.checkpoint import huggingface
from mimo_jax.data.tokenizer import Tokenizer

MODEL = dataclasses.replace(MIMO, vocab_size=120, layers=("global_dense", "window_moe"), max_positions=512)
STOP = 1
COMPLETIONS_ARE_DEPRECATED = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
# The pool holds one of the longest sequences, and little more.
SETTINGS = {"port": 0, "name": "tiny", "slots": 2, "cache_tokens": 640}
# What the scripted model writes, token by token. Tags are cut on purpose.
SCRIPT = [
    "<think>Hm",
    ".</thi",
    "nk>Sure ☺.<tool_",
    "call><function=add>",
    "<parameter=a>7</parameter><parameter=b>007</param",
    "eter></function></tool_call><tool_call><func",
    "tion=undo></function></tool_call>",
]


def write_random_model(folder):
    """Special tokens, and the rows past the tokenizer's, are unlikely."""
    tokenizer, params = Tokenizer.characters(string.printable), random_params(MODEL)
    params["head"][:5] = params["head"][tokenizer.vocab_size :] = 0
    huggingface.export(huggingface.ModelCard(MODEL, tokenizer, (STOP,)), params, folder)
    return folder


def write_scripted_model(folder):
    """Its layers add nothing, and its head gives the token that follows in `SCRIPT`."""
    tokenizer = chat_tokenizer(words=SCRIPT)
    params = jax.tree.map_with_path(
        lambda path, x: np.full_like(x, path[-1].key == "scale"), random_params(MODEL)
    )
    chain = [*tokenizer.encode("<|assistant|>"), *(tokenizer.encode(word)[0] for word in SCRIPT), STOP]
    for place, (token, following) in enumerate(itertools.pairwise(chain)):
        params["embedding"][token, place], params["head"][following, place] = 1, 10
    huggingface.export(huggingface.ModelCard(MODEL, tokenizer, (STOP,)), params, folder)
    return folder


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random"))


def client_for(server, kind=openai.OpenAI, api_key="none"):
    """It checks each answer against its own types, and never tries again."""
    return kind(
        base_url=server.url, api_key=api_key, max_retries=0, timeout=300, _strict_response_validation=True
    )


@contextlib.contextmanager
def serving(model, **settings):
    with mimo_jax.serve(model, **SETTINGS | settings) as server, client_for(server) as client:
        yield server, client


def health(client):
    return client.get(str(client.base_url.join("/health")), cast_to=object)


def wait_until_idle(client):
    """Fails unless every sequence, slot and page is given back."""
    wait_for(
        lambda: not any(map(health(client).get, ["sequences", "waiting", "running", "pages"])), seconds=120
    )
