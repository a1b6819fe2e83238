"""Media in the sampler and in the train step, against one plain pass through encoders and backbone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.engines import watch_encoding
from support.media import ENCODERS, OMNI, omni_card, picture, sound
from support.models import engine_for, random_params

from mimo_jax import optim
from mimo_jax.data.media.parts import marked
from mimo_jax.data.media.rounds import deal, inputs_of
from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.losses.supervised import SupervisedLoss, before_generated, supervised_examples
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model.backbone import Backbone, head_matrix
from mimo_jax.model.backends import PLATFORMS
from mimo_jax.model.encoders.embedding import Embedded, encode, encoders_of
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.model.parameters import parameter_shardings
from mimo_jax.rl.types import Context, Segment
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.sampling.state import Spec, Weights
from mimo_jax.training.step import Trainer

MODEL = dataclasses.replace(OMNI, layers=("global_dense",))
PARAMS, TOKENIZER = random_params(MODEL), omni_card().tokenizer
LENGTH = 96


def turn(*pieces):
    chat = [{"role": "user", **marked(pieces)}]
    return TOKENIZER.encode_turn([TOKENIZER.render(chat)], chat)


def answered(prompt, *tokens):
    return Context((prompt, Segment(np.array(tokens, np.int32), generated=True)))


SMALL, OTHER, LARGE, SOUND = picture(), picture(seed=1), picture(24, 20), sound(0.7)
CONTEXTS = [
    answered(turn("a", SMALL), 20, 21),
    answered(turn("a", SMALL), 22),
    answered(turn("a", OTHER), 20, 21),  # The same tokens as the first.
    answered(turn(SOUND, "b", LARGE, SMALL), 23, 24, 25),
]


@jax.jit
def plain_logprobs(params, tokens, inputs, places):
    """Each item is encoded alone."""
    values, mask = jnp.zeros((LENGTH, MODEL.width)), jnp.zeros(LENGTH, bool)
    for own, where in zip(inputs, places, strict=True):
        found = encode(MODEL, Execution(), encoders_of(params), own)[0]
        values, mask = values.at[where].set(found, mode="drop"), mask.at[where].set(True, mode="drop")
    inputs = (tokens[None], Layout.causal((1, LENGTH)))
    out = Backbone(MODEL).apply({"params": params}, *inputs, media=Embedded(values[None], mask[None]))
    logprobs = jax.nn.log_softmax(out.hidden[0] @ head_matrix(params).T)
    return logprobs[jnp.arange(LENGTH - 1), tokens[1:]]


def plain_inputs(context):
    """Unused places hold a sound and pictures that go nowhere, so that one program serves."""
    spare = iter(CONTEXTS[-1].media)
    slots = [next(spare)._replace(start=LENGTH) for _ in range(3)]
    pictures = iter((1, 2))
    for inset in context.media:
        slots[0 if inset.item.media.kind == "audio" else next(pictures)] = inset
    inputs = [inputs_of(next(deal([item], 1)), ENCODERS) for _, item in slots]
    places = [np.where(np.arange(32) < item.tokens, start + np.arange(32), LENGTH) for start, item in slots]
    tokens = np.pad(context.tokens, (0, LENGTH - len(context.tokens)))
    return tokens, inputs, places


def plain(context):
    return np.asarray(plain_logprobs(PARAMS, *plain_inputs(context)))[before_generated(context)]


@functools.cache
def plain_gradient():
    """Of the mean loss of all generated tokens, one context at a time."""
    part = jax.jit(jax.value_and_grad(lambda p, weights, *inputs: -weights @ plain_logprobs(p, *inputs)))
    masks = np.float32([np.isin(np.arange(LENGTH - 1), before_generated(c)) for c in CONTEXTS])
    parts = [part(PARAMS, x, *plain_inputs(c)) for x, c in zip(masks / masks.sum(), CONTEXTS, strict=True)]
    return jax.tree.map(lambda *terms: np.sum(terms, axis=0), *jax.device_get(parts))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "share"), [(MeshConfig(), True), (MeshConfig(fsdp=2, context=2, tensor=2), False)]
)
def test_the_step_gives_the_plain_gradient_of_backbone_and_encoders(mesh, share):
    execution = Execution(mesh := make_mesh(mesh))
    model, params = Backbone(MODEL, execution), jax.device_put(PARAMS, parameter_shardings(PARAMS, mesh))
    adamw = (optim.OPTIMIZERS["adamw"], optim.OptimizerConfig(), 1)
    trainer = Trainer(SupervisedLoss(model), params, *adamw, mesh, model=model)
    windows = execution.shards("sequence")
    layout = (share, execution.shards("targets"), windows > 1, windows, ENCODERS, mesh.size)
    batches = list(pack(supervised_examples(CONTEXTS), BatchShape(2, 64, 64, MODEL.vocab_size, *layout)))
    assert (
        sum((b.layout.positions >= 0).sum() for b in batches) < sum(len(c.tokens) - 1 for c in CONTEXTS)
    ) == share
    grads, stats = trainer.gradient(params, None, batches)
    loss, expected = plain_gradient()
    assert stats["loss"] == pytest.approx(float(loss), abs=1e-5)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(grads), jax.tree.leaves(expected), strict=True):
        assert np.any(theirs) != (path[0].key == "audio_tokenizer") or "bias" in str(path), path
        np.testing.assert_allclose(
            ours, theirs, atol=1e-4 * max(np.abs(theirs).max(), 1e-2), err_msg=str(path)
        )


@pytest.fixture(params=[MeshConfig(), pytest.param(MeshConfig(data=2, tensor=2), marks=pytest.mark.slow)])
def engine(request, monkeypatch):
    monkeypatch.setitem(PLATFORMS, "gpu", dataclasses.replace(PLATFORMS["gpu"], prefill_chunk=64))  # A CPU's.
    mesh = make_mesh(request.param)
    engine = engine_for(Spec(MODEL, Execution(mesh)), 4, LENGTH - 4, 4)
    engine.replica.load(Weights(jax.device_put(PARAMS, parameter_shardings(PARAMS, mesh))))
    return engine


def completed(engine, prompt, history=None):
    request = Request(prompt.tokens, Sampling(4), history=history, keep=True, media=prompt.media)
    ((context,),) = engine.generate([request])
    np.testing.assert_allclose(context.segments[-1].logprobs, plain(context)[-4:], atol=1e-5)
    return context


def test_the_sampler_agrees_across_chunks_and_a_later_turn_encodes_only_its_new_media(engine, monkeypatch):
    encoded = watch_encoding(monkeypatch)
    first = completed(engine, turn("a" * 45, LARGE))
    assert first.media[0].start < engine.capacity.chunk < first.media[0].stop
    short = completed(engine, turn(SMALL))
    prefilled, later = engine.prefilled, turn(SOUND, OTHER)
    completed(engine, later, short)
    assert (len(encoded), engine.prefilled - prefilled) == (4, len(later.tokens))
    engine.restart(1)
    completed(engine, later, short)
    assert len(encoded) == 7


def test_another_picture_under_equal_tokens_misses_the_cache(engine):
    seen, other = completed(engine, turn(SMALL)), turn(OTHER)
    prefilled, later = engine.prefilled, turn("b")
    np.testing.assert_array_equal(other.tokens, seen.segments[0].tokens)
    completed(engine, later, Context((other, seen.segments[1])))
    assert engine.prefilled - prefilled == len(seen.tokens) + len(later.tokens) - 1
