import contextlib
import math
import socket
import types

import jax
import numpy as np
import openai
import pytest
from support.chats import chat_tokenizer
from support.endpoints import fenced_texts, scripted_endpoint
from support.models import random_params
from support.servers import MODEL, STOP

from mimo_jax.checkpoint import huggingface
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges import prompts
from mimo_jax.judges.base import Candidate, Criterion
from mimo_jax.judges.load import JudgeConfig, load_judge
from mimo_jax.serving import start

CRITERIA = [Criterion("It is right."), Criterion("It is short.")]


def write_model(folder, weights):
    """Whatever it has read, its next token is one of `weights`, in those proportions."""
    tokenizer = chat_tokenizer(words=list(weights))
    params = jax.tree.map_with_path(
        lambda path, x: np.full_like(x, path[-1].key == "scale"), random_params(MODEL)
    )
    params["embedding"][:, 0] = 1
    for word, weight in weights.items():
        params["head"][tokenizer.encode(word)[0], 0] = (9 + math.log(weight)) / params["head"].shape[1] ** 0.5
    huggingface.export(huggingface.ModelCard(MODEL, tokenizer, (STOP,)), params, folder)
    return str(folder)


@pytest.mark.slow
def test_the_sampler_rules_by_the_odds_of_yes_and_no(tmp_path, monkeypatch, capsys):
    # This model reads 512 characters in all, so it is spared the instructions.
    whole = prompts.messages
    monkeypatch.setattr(prompts, "messages", lambda *a, **k: whole(*a, **k)[1:])
    model = write_model(tmp_path, {"Well": 9, "Yes": 2, "YES": 1, "No": 1})
    config = JudgeConfig("local", model, concurrency=2, options={"cache_tokens": "640"})
    with contextlib.closing(load_judge(config, None)) as judge:
        assert judge.usage()["calls"] == 0 and judge._server is None
        assert judge.check("t", Candidate("long " * 999, (b"png",)), CRITERIA) == [False, False]
        assert judge.compare("t", [Candidate("a"), Candidate("b")], CRITERIA) == pytest.approx(
            [0.75] * 2, 1e-3
        )
        port = judge._server.port
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=judge._server.url, api_key="none").models.list()
    assert "got only 2 of 6 easy questions right" in capsys.readouterr().err
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    with pytest.raises(InfrastructureError, match="closed"):
        judge.check("t", Candidate("new"), CRITERIA)


@pytest.mark.parametrize(("usual", "standing"), [(0.25, 0.2), (1.5, 0.6)], ids=["sound", "agreeable"])
def test_bad_or_no_work_fails_and_so_does_work_that_confuses_the_model(monkeypatch, capsys, usual, standing):
    def script(body):
        _, text = fenced_texts(body)
        odds = {"An apple.": 9, "Ann, come to dinner at 7 pm.": 9, "good": 3}.get(text, usual)
        words = {"Hm": 1} if text == "odd" else {" yes": odds / 10, "No": 0.1}
        top = [{"token": word, "logprob": math.log(mass)} for word, mass in words.items()]
        return {"content": "", "logprobs": {"content": [{"top_logprobs": top}]}}

    with scripted_endpoint(script) as endpoint:
        server = types.SimpleNamespace(url=endpoint.url, close=lambda: None)
        monkeypatch.setattr(start, "serve", lambda *_, **__: server)
        judge = load_judge(JudgeConfig("local", "m"), None)
        group = [Candidate(text) for text in ("bad", "good", "")]
        assert judge.compare("t", group, CRITERIA) == pytest.approx([standing, 0.75, standing])
        assert [judge.check("t", each, CRITERIA[:1]) for each in group] == [[False], [True], [False]]
        assert judge.check("t", Candidate("odd"), CRITERIA) == [False, False]
        faults = [Criterion("It is neat.", graded=True), Criterion("It cheats.", fault=True)]
        assert judge.rate("t", [Candidate("odd")], faults) == [[0, 1]]
        assert judge.check("t", Candidate("odd"), faults[1:]) == [True]
    assert ("easy questions" in capsys.readouterr().err) == (usual > 1)


def test_a_model_that_never_says_yes_or_no_stops_the_run(monkeypatch):
    with scripted_endpoint(lambda _: {"content": "", "logprobs": {"content": []}}) as endpoint:
        server = types.SimpleNamespace(url=endpoint.url, close=lambda: None)
        monkeypatch.setattr(start, "serve", lambda *_, **__: server)
        with pytest.raises(UserError, match="neither yes nor no"):
            load_judge(JudgeConfig("local", "m"), None).check("t", Candidate("x"), CRITERIA)


def test_several_processes_are_refused(monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(UserError, match="several JAX processes"):
        load_judge(JudgeConfig("local", "m"), None)
