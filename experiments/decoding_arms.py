"""The arms of `decoding`. Each imports only its own framework.

An arm returns, for each batch size, `runs` and `likeliest`: each prompt's most likely next token. A run's
prefill ends when every prompt has its first new token; what follows is decoding.
"""

import ctypes
import dataclasses
import functools
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from experiments import harness

TOP_P = 0.97
_MICRO_BATCHES = (8, 16, 32)
_TRIAL_STEPS = 4


@dataclasses.dataclass(frozen=True)
class Job:
    model: str  # A folder.
    prompts: list[list[int]]  # Of one length. A batch takes the first so many.
    batches: list[int]
    new_tokens: int
    repeats: int
    gguf: dict[str, str]  # The model's files for llama.cpp, by type.


def _run(start: float, prefilled: float, decoded_tokens: int, **rest: float) -> dict[str, float]:
    """A run that ends now."""
    seconds = {"prefill_seconds": prefilled - start, "decode_seconds": time.perf_counter() - prefilled}
    return {**seconds, "decoded_tokens": decoded_tokens, **rest}


def run_ours(job: Job) -> dict[int, Any]:
    """The engine in bfloat16, with as many slots as prompts, no drafter and no records for training."""
    from mimo_jax import runtime
    from mimo_jax.checkpoint.sources import open_model
    from mimo_jax.loaded.stored import load_for_sampling
    from mimo_jax.sampling.requests import Request, Sampling

    runtime.start()
    source = open_model(job.model)
    source = dataclasses.replace(source, card=dataclasses.replace(source.card, stop_tokens=()))

    def timed(engine: Any, requests: list[Request]) -> dict[str, float]:
        start = time.perf_counter()
        silent = {engine.submit(request) for request in requests}
        while silent:
            silent -= {update.ticket for update in engine.tick(steps=1) if len(update.tokens)}
        prefilled, tokens = time.perf_counter(), 0
        while engine.busy:
            tokens += sum(len(update.tokens) for update in engine.tick())
        return _run(start, prefilled, tokens)

    def measure(batch: int) -> dict[str, Any]:
        engine = load_for_sampling(
            source, "bfloat16", False, batch, len(job.prompts[0]), job.new_tokens
        ).engine

        def requests(sampling: Sampling, seed: int) -> list[Request]:
            prompts = enumerate(job.prompts[:batch])
            return [Request(prompt, sampling, seed=(seed, row), replay=False) for row, prompt in prompts]

        greedy = list(engine.generate(requests(Sampling(2, temperature=0.0, top_p=TOP_P), 0)))  # Compiles.
        sampling = Sampling(job.new_tokens, top_p=TOP_P)
        return {
            "likeliest": [int(context.segments[-1].tokens[0]) for [context] in greedy],
            "runs": [timed(engine, requests(sampling, seed)) for seed in range(job.repeats)],
        }

    return {batch: measure(batch) for batch in job.batches}


def run_transformers(job: Job, dtype: str) -> dict[int, Any]:
    """`generate`, with its default attention, cache and experts."""
    import torch
    import transformers

    torch.set_num_threads(harness.cores())  # As many as XLA takes.
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)
    model.to("cuda" if harness.on_gpu() else "cpu")
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_p=TOP_P, top_k=0)  # No stop.

    def timed(prompts: list[list[int]], new_tokens: int) -> tuple[dict[str, float], list[int]]:
        likeliest, ends = [], []

        def watch(_: Any, logits: Any) -> Any:
            if not likeliest:
                likeliest.extend(logits.argmax(-1).tolist())
            return logits

        def clock(*_: Any, **__: Any) -> bool:
            ends.append(harness.torch_clock())
            return False

        ids, start = torch.tensor(prompts, device=model.device), harness.torch_clock()
        with torch.inference_mode():
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=new_tokens,
                logits_processor=[watch],
                stopping_criteria=[clock],
            )
        return _run(start, ends[0], output[:, ids.shape[1] + 1 :].numel()), likeliest

    def measure(batch: int) -> dict[str, Any]:
        if harness.on_gpu():  # cuDNN plans anew for each length of the cache.
            timed(job.prompts[:batch], job.new_tokens)
        timed([prompt[:1] for prompt in job.prompts[:batch]], 2)  # Warms up the shapes of decoding.
        runs = [timed(job.prompts[:batch], job.new_tokens) for _ in range(job.repeats)]
        return {"likeliest": runs[0][1], "runs": [run for run, _ in runs]}

    return {batch: measure(batch) for batch in job.batches}


class _LlamaContext:
    """A context of llama.cpp, with one sequence for each prompt."""

    def __init__(self, model: Any, sequences: int, length: int, flash_attention: bool) -> None:
        import llama_cpp as api

        options = api.llama_context_default_params()
        options.n_seq_max, options.n_ctx, options.n_batch = sequences, sequences * length, sequences * length
        options.n_threads = options.n_threads_batch = harness.cores()
        options.flash_attn_type, options.swa_full = int(flash_attention), False
        self._api, self._context = api, api.llama_init_from_model(model, options)
        if not self._context:
            raise RuntimeError("llama.cpp could not make a context")
        self._memory = api.llama_get_memory(self._context)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._batch = api.llama_batch_init(options.n_batch, 0, 1)
        self._sampler = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        api.llama_sampler_chain_add(self._sampler, api.llama_sampler_init_top_p(TOP_P, 1))
        api.llama_sampler_chain_add(self._sampler, api.llama_sampler_init_dist(0))
        self.sampling_seconds = 0.0

    def close(self) -> None:
        self._api.llama_sampler_free(self._sampler)
        self._api.llama_batch_free(self._batch)
        self._api.llama_free(self._context)

    def feed(self, rows: list[list[int]], position: int, first: int = 0) -> list[int]:
        """Feeds rows of one length to the sequences from `first` on, and samples a token after each."""
        batch, length = self._batch, len(rows[0])
        if position == 0:
            self._api.llama_memory_clear(self._memory, False)
        batch.n_tokens = len(rows) * length
        for index, token in enumerate(itertools.chain(*rows)):
            row, offset = divmod(index, length)
            batch.token[index], batch.pos[index] = token, position + offset
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, first + row
            batch.logits[index] = offset == length - 1
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self._api.llama_synchronize(self._context)
        start, ends = time.perf_counter(), range(length - 1, batch.n_tokens, length)
        tokens = [self._api.llama_sampler_sample(self._sampler, self._context, index) for index in ends]
        self.sampling_seconds += time.perf_counter() - start
        return tokens

    def step(self, tokens: list[int], position: int, micro_batch: int) -> list[int]:
        """Splits the batch as `-ub` does, but without slowing the prefill."""
        starts = range(0, len(tokens), micro_batch)
        parts = [self.feed([[t] for t in tokens[i : i + micro_batch]], position, i) for i in starts]
        return list(itertools.chain(*parts))

    def likeliest(self, index: int) -> int:
        logits = self._api.llama_get_logits_ith(self._context, index)
        return int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())

    def trials(self, prompts: list[list[int]]) -> dict[int, float]:
        """The quickest of a few steps at each micro-batch. To save time, all sequences share one prefill."""
        self.feed(prompts[:1], 0)
        for sequence in range(1, len(prompts)):
            self._api.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)
        sizes = sorted({min(size, len(prompts)) for size in _MICRO_BATCHES} | {len(prompts)})
        tokens, seconds = [prompt[-1] for prompt in prompts], dict.fromkeys(sizes, np.inf)
        for position, size in enumerate(sizes * _TRIAL_STEPS, len(prompts[0])):
            start, self.sampling_seconds = time.perf_counter(), 0.0
            tokens = self.step(tokens, position, size)
            seconds[size] = min(seconds[size], time.perf_counter() - start - self.sampling_seconds)
        return seconds


def run_llama_cpp(job: Job) -> dict[int, Any]:
    """Through its C interface, in whichever settings decode fastest in a trial at each batch size."""
    import llama_cpp as api

    @api.llama_log_callback
    def errors_only(level: int, text: bytes, _: Any) -> None:
        if level == 4:  # GGML_LOG_LEVEL_ERROR
            sys.stderr.write(text.decode(errors="replace"))

    api.llama_log_set(errors_only, ctypes.c_void_p())
    api.llama_backend_init()
    options = api.llama_model_default_params()
    models = {kind: api.llama_model_load_from_file(path.encode(), options) for kind, path in job.gguf.items()}
    if not all(models.values()):
        raise RuntimeError("llama.cpp could not load the model")
    length = len(job.prompts[0])
    room = length + max(job.new_tokens, (len(_MICRO_BATCHES) + 1) * _TRIAL_STEPS)

    def measure(batch: int) -> dict[str, Any]:
        prompts, trials, runs = job.prompts[:batch], [], []
        for kind, flash_attention in itertools.product(models, (False, True)):
            context = _LlamaContext(models[kind], batch, room, flash_attention)
            trials += [
                {"type": kind, "flash_attention": flash_attention, "micro_batch": size, "seconds": seconds}
                for size, seconds in context.trials(prompts).items()
            ]
            context.close()
        best = min(trials, key=lambda trial: trial["seconds"])
        context = _LlamaContext(models[best["type"]], batch, room, best["flash_attention"])
        for _ in range(job.repeats):
            start = time.perf_counter()
            tokens = context.feed(prompts, 0)
            likeliest = [context.likeliest(index) for index in range(length - 1, batch * length, length)]
            prefilled, context.sampling_seconds, count = time.perf_counter(), 0.0, 0
            for position in range(length, length + job.new_tokens - 1):
                tokens = context.step(tokens, position, best["micro_batch"])
                count += len(tokens)
            runs.append(_run(start, prefilled, count, sampling_seconds=context.sampling_seconds))
        context.close()
        return {"likeliest": likeliest, "runs": runs, "settings": best, "trials": trials}

    outcome = {batch: measure(batch) for batch in job.batches}
    api.llama_log_set(ctypes.cast(None, api.llama_log_callback), None)  # Ours is about to be freed.
    return outcome


ARMS: dict[str, Callable[[Job], dict[int, Any]]] = {
    "mimo_jax": run_ours,
    "transformers": functools.partial(run_transformers, dtype="bfloat16"),
    "transformers_float32": functools.partial(run_transformers, dtype="float32"),
    "llama_cpp": run_llama_cpp,
}

if __name__ == "__main__":
    harness.arm_main(lambda name, fields, _: ARMS[name](Job(**fields)))
