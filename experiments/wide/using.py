"""The arms that use a model: sample, eval, serve, score and an agent's turns."""

import concurrent.futures
import functools
import json
import re
import statistics
import subprocess
import time
import urllib.request
from typing import Any

import mimo_jax
from experiments import harness
from experiments.wide import inputs
from experiments.wide.jobs import HELD, Done, Job, Maker, command, command_line, json_lines

_GREEDY: dict[str, Any] = {"temperature": 0, "max_new_tokens": inputs.NEW_TOKENS}
_SCORED_TOGETHER = 4  # By transformers, of rows sorted by length. More only add padding.
_TURNS, _TURN_TOKENS, _TURN = 6, 16, "Go on, please."
# For each of the server's routes: what it calls the history and the limit, and what else a request needs.
_ROUTES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "chat/completions": ("messages", "max_tokens", {"stream_options": {"include_usage": True}}),
    "responses": ("input", "max_output_tokens", {}),
    "messages": ("messages", "max_tokens", {}),
}


def _model(job: Job, maker: Maker = inputs.model) -> str:
    return str((job.input(maker) / "files").resolve())


def _rows(job: Job, maker: Any = inputs.questions) -> Any:
    return job.input(maker) / "rows.jsonl"


def _chats(job: Job, maker: Any = inputs.questions) -> list[Any]:
    return [[{"role": "user", "content": row["question"]}] for row in json_lines(_rows(job, maker))]


@functools.cache
def _transformers(folder: str, dtype: str) -> Any:
    import torch
    import transformers

    torch.set_num_threads(harness.cores())
    torch.set_grad_enabled(False)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@functools.cache
def _transformers_tokenizer(folder: str) -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")


def _peer(job: Job, maker: Maker = inputs.model) -> Any:
    return _transformers(_model(job, maker), (job.input(inputs.peer_dtype) / "name").read_text())


@functools.cache
def _loaded(model: str) -> Any:
    return mimo_jax.load_model(model)


def sample_loaded(job: Job, maker: Maker = inputs.model) -> Done:
    return Done(sum(len(x["tokens"]) for x in _loaded(_model(job, maker)).sample(_rows(job), **_GREEDY)))


def eval_loaded(job: Job) -> Done:
    metrics = _loaded(_model(job)).evaluate(json_lines(_rows(job)), **_GREEDY)
    return Done(metrics["tasks"] * metrics["mean_length"])


def eval_against(job: Job) -> Done:
    """The model is its own baseline, so the rate is that of twice the tokens."""
    flags = {"against": _model(job), "data": _rows(job), "out": f"{job.scratch}/answers.jsonl"}
    found = json.loads(*command("eval", model=_model(job), **flags, **_GREEDY))
    return Done(sum(found[side]["tasks"] * found[side]["mean_length"] for side in ("model", "against")))


def transformers_generate_twice(job: Job) -> Done:
    return Done(sum(transformers_generate(job).amount for _ in range(2)))


def sample_command(job: Job) -> Done:
    lines = command("sample", model=_model(job), input=_rows(job), **_GREEDY)
    return Done(sum(len(json.loads(line)["tokens"]) for line in lines))


def sample_call(job: Job) -> Done:
    return Done(sum(len(x["tokens"]) for x in mimo_jax.sample(_model(job), _rows(job), **_GREEDY)))


def eval_command(job: Job) -> Done:
    metrics = json.loads(*command("eval", model=_model(job), data=_rows(job), **_GREEDY))
    return Done(metrics["tasks"] * metrics["mean_length"])


def eval_call(job: Job) -> Done:
    metrics = mimo_jax.evaluate(_model(job), _rows(job), **_GREEDY)
    return Done(metrics["tasks"] * metrics["mean_length"])


def transformers_generate(job: Job, maker: Maker = inputs.model) -> Done:
    tokenizer = _transformers_tokenizer(_model(job))
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    batch = tokenizer.apply_chat_template(_chats(job), **options)
    whole = _peer(job, maker).generate(**batch, do_sample=False, max_new_tokens=inputs.NEW_TOKENS)
    rows, stop = whole[:, batch["input_ids"].shape[1] :].tolist(), tokenizer.eos_token_id
    return Done(sum(row.index(stop) + 1 if stop in row else len(row) for row in rows))


def _post(url: str, key: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return _without_proxy().open(request)


@functools.cache
def _without_proxy() -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(urllib.request.ProxyHandler({}))


@functools.cache
def _server(model: str) -> str:
    line = command_line("serve", model=model, port=0, api_key="wide")
    server: Any = HELD.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
    HELD.callback(server.terminate)
    return server.stdout.readline().strip()


def serve_endpoint(route: str, job: Job) -> Done:
    """Each question is a streamed request of its own, and all are sent at once."""
    url, chats = f"{_server(_model(job))}/{route}", _chats(job)
    history, limit, more = _ROUTES[route]

    def ask(messages: Any) -> int:
        body = {history: messages, limit: inputs.NEW_TOKENS, "temperature": 0, "stream": True}
        with _post(url, "wide", **body, **more) as reply:
            return int(re.findall(r'"(?:completion|output)_tokens": ?(\d+)', reply.read().decode())[-1])

    with concurrent.futures.ThreadPoolExecutor(len(chats)) as pool:
        return Done(sum(pool.map(ask, chats)))


def _scored(rows: Any) -> Done:
    logprobs = [logprob for row in rows for logprob in row]
    return Done(len(logprobs), value=statistics.fmean(logprobs))


def score_command(job: Job) -> Done:
    lines = command("score", model=_model(job), input=_rows(job, inputs.token_rows))
    return _scored(json.loads(line)["logprobs"] for line in lines)


def score_call(job: Job) -> Done:
    return _scored(row["logprobs"] for row in mimo_jax.score(_model(job), _rows(job, inputs.token_rows)))


def score_loaded(job: Job) -> Done:
    return _scored(row["logprobs"] for row in _loaded(_model(job)).score(_rows(job, inputs.token_rows)))


def transformers_score(job: Job) -> Done:
    import torch

    rows, found = sorted((row["tokens"] for row in json_lines(_rows(job, inputs.token_rows))), key=len), []
    for start in range(0, len(rows), _SCORED_TOGETHER):
        own = rows[start : start + _SCORED_TOGETHER]
        tokens = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, own)], batch_first=True)
        logits = _peer(job)(tokens[:, :-1], use_cache=False).logits.float()  # No token sees the padding.
        logprobs = logits.gather(-1, tokens[:, 1:, None])[..., 0] - logits.logsumexp(-1)
        found += [x[: len(row) - 1].tolist() for x, row in zip(logprobs, own, strict=True)]
    return _scored(found)


def encode_prompts(job: Job) -> Done:
    from mimo_jax.data.inputs import read_inputs

    tokenizer = our_tokenizer(_model(job))
    prompts = read_inputs(_rows(job, inputs.many_questions), tokenizer, tokenizer.vocab_size, 1024)
    return Done(len(prompts), value=sum(len(prompt.tokens) for prompt in prompts))


@functools.cache
def our_tokenizer(folder: str) -> Any:
    from etils import epath

    from mimo_jax.data.tokenizer import Tokenizer

    return Tokenizer.load(epath.Path(folder))


def transformers_prompts(job: Job) -> Done:
    chats, tokenizer = _chats(job, inputs.many_questions), _transformers_tokenizer(_model(job))
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return Done(len(prompts), value=sum(map(len, prompts)))


def talk(messages: list[Any], base_url: str, api_key: str) -> dict[str, Any]:
    """An agent that only asks for more, so that its turns cost what the endpoint and the engine do."""
    for _ in range(_TURNS):
        with _post(f"{base_url}/chat/completions", api_key, messages=messages) as reply:
            messages = [*messages, json.load(reply)["choices"][0]["message"]]
        messages.append({"role": "user", "content": _TURN})
    return {"reward": 1.0}


def agent_turns(job: Job) -> Done:
    rollout = {"max_prompt_tokens": 768, "max_new_tokens": _TURN_TOKENS}
    config = {"agent": {"function": f"{__file__}:talk"}, "rollout": rollout}
    run = job.input(inputs.little_run) / "run"
    metrics = mimo_jax.evaluate(run, _rows(job), config=config, n=job.size(1, 4))
    if metrics["agent/turns"] != _TURNS:
        raise RuntimeError(f"the agent took {metrics['agent/turns']} turns of {_TURNS}")
    return Done(metrics["tasks"] * metrics["n"] * _TURNS)


def engine_turns(job: Job) -> Done:
    """As many completions straight from a warm engine, each after only the tokens that its turn adds."""
    from mimo_jax import runtime
    from mimo_jax.checkpoint.sources import open_model
    from mimo_jax.loaded.stored import DTYPE, load_for_sampling
    from mimo_jax.sampling.requests import Request, Sampling

    runtime.start()
    source = open_model(job.input(inputs.little_run) / "run")
    engine = load_for_sampling(source, DTYPE, False, 32, 768, _TURN_TOKENS).engine
    texts = [text for (chat,) in _chats(job) for text in (chat["content"], *[_TURN] * (_TURNS - 1))]
    prompts = source.card.tokenizer.encode_prompts(texts * job.size(1, 4))
    requests = [Request(x, Sampling(_TURN_TOKENS), 1, (n,), replay=False) for n, x in enumerate(prompts)]
    list(engine.generate(requests[:1]))
    start = time.perf_counter()
    return Done(len(list(engine.generate(requests))), time.perf_counter() - start)
