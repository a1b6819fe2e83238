"""The real sampler feeds the real loss: their log-probabilities agree, and the gradient is that of Eq. 1."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import models
from support.examples import policy_examples
from support.models import engine_for

from mimo_jax import optim
from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.losses.policy import PolicyLoss
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import DrafterConfig, init_drafter
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, parameter_shardings, publish
from mimo_jax.rl import objectives, types
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.sampling.state import Spec, Weights
from mimo_jax.training.step import Trainer

MODEL = dataclasses.replace(models.MIMO, layers=("window_moe", "global_moe", "window_moe"))
DRAFTER = DrafterConfig(layers=1, block=3, window=8, taps=2)
SAMPLING = Sampling(max_new_tokens=14, temperature=1.3, top_p=0.9)
BOUNDS = objectives.ClipBounds(0.5, 2.0, 0.4, 1.5)
LONGEST = 9 + SAMPLING.max_new_tokens


@functools.cache
def rollouts(dtype):
    """The compute weights, and four groups of four that were sampled from them with speculation."""
    drafter = jax.eval_shape(functools.partial(init_drafter, DRAFTER, MODEL), jax.random.key(0))
    masters = (models.random_params(MODEL), models.randomized(drafter, seed=1))
    weights = Weights(*(publish(tree, Precision(dtype, mxfp4=True), Execution()) for tree in masters))
    spec = Spec(MODEL, Execution(), (2, 3), DRAFTER, DRAFTER.block, Precision(dtype, mxfp4=True))
    engine = engine_for(spec, 6, 9, SAMPLING.max_new_tokens)
    engine.replica.load(weights)
    rng = np.random.default_rng(0)
    # Prompts may hold the stop tokens and the padding's id.
    prompts = [[0, 2, 3], *(rng.integers(0, MODEL.vocab_size, length) for length in (1, 6, 9))]
    groups = list(engine.generate(Request(prompt, SAMPLING, 4, (0, i)) for i, prompt in enumerate(prompts)))
    assert engine.counts.emitted > 1.1 * engine.counts.steps, "drafts must be accepted"
    turns = [context.segments[-1] for group in groups for context in group]
    assert {turn.finish for turn in turns} == {"stop", "length"}
    assert max(len(turn.tokens) for turn in turns) > 2 * models.WINDOW
    samples = [
        types.Sample(0, None, "", tuple(types.Sequence((c,), "", advantage=rng.normal()) for c in group))
        for group in groups
    ]
    return weights.backbone, samples


def changed(samples, change):
    """The samples, with `change` applied to each context."""
    replace = dataclasses.replace
    return [
        replace(group, sequences=tuple(replace(s, contexts=(change(*s.contexts),)) for s in group.sequences))
        for group in samples
    ]


def batches(samples, rows=2, tokens=64, share=True, **replay):
    lengths = np.array([[sequence.length for sequence in sample.sequences] for sample in samples])
    examples = policy_examples(samples, objectives.prompt_mean(lengths), **replay)
    return list(pack(examples, BatchShape(rows, tokens, tokens, MODEL.vocab_size, share)))


def policy_loss(execution):
    return PolicyLoss(Backbone(MODEL, execution), objectives.masked_policy_gradient, SAMPLING.temperature)


forward = jax.jit(policy_loss(Execution()).__call__)


def gaps(weights, samples, **options):
    stats = jax.device_get([forward(weights, BOUNDS, batch)[1] for batch in batches(samples, **options)])
    mean = sum(part["gap"] for part in stats) / sum(part["compared"] for part in stats)
    return float(mean), float(max(part["gap_max"] for part in stats))


@pytest.mark.parametrize(("dtype", "mean", "largest"), [("float32", 1e-4, 1e-3), ("bfloat16", 0.03, 0.3)])
def test_sampler_and_trainer_agree(dtype, mean, largest):
    found = gaps(*rollouts(dtype))
    print(f"{dtype}: logprob_gap {found[0]:.2g}, logprob_gap_max {found[1]:.2g}")
    assert found[0] < mean and found[1] < largest


def test_routes_shifted_by_a_token_break_the_agreement():
    weights, samples = rollouts("float32")

    def shift(context):
        return dataclasses.replace(context, routes=np.concatenate([context.routes[:1], context.routes[:-1]]))

    mean, largest = gaps(weights, changed(samples, shift))
    assert mean > 1e-2 and largest > 1e-1


def test_the_routes_that_replay_changes_are_counted():
    weights, samples = rollouts("float32")
    loss = jax.jit(dataclasses.replace(policy_loss(Execution()), expert_statistics=True).__call__)

    def share(change):
        parts = batches(
            changed(samples, lambda c: dataclasses.replace(c, routes=change(c.routes))), share=False
        )
        counts = [loss(weights, BOUNDS, batch)[1]["experts/rerouted/sum"] for batch in parts]
        return sum(counts) / sum(batch.mask.sum() for batch in parts)

    def in_one_layer(routes):
        return np.concatenate([routes[:, :1, :1].repeat(routes.shape[2], 2), routes[:, 1:]], 1)

    assert share(lambda routes: routes[..., ::-1]) == 0
    assert share(in_one_layer) == pytest.approx(1 / 3)


def test_dropping_the_sets_breaks_the_agreement():
    mean, largest = gaps(*rollouts("float32"), candidates=False)
    assert mean > 1e-2 and largest > 1e-2


@functools.cache
def stale_rollouts():
    """As if other weights had sampled them, so that ratios fall on both sides of all four bounds."""
    weights, samples = rollouts("float32")
    rng = np.random.default_rng(1)

    def disturb(context):
        prompt, turn = context.segments
        logprobs = turn.logprobs + np.float32(rng.normal(0, 0.7, len(turn.tokens)))
        return dataclasses.replace(context, segments=(prompt, dataclasses.replace(turn, logprobs=logprobs)))

    return jax.device_get(weights), changed(samples, disturb)


@functools.cache
def plain_gradient():
    """Eq. 1, one sequence at a time: no packing, no replayed routes, and a dense mask for the sets."""
    weights, samples = stale_rollouts()

    @jax.jit
    @jax.value_and_grad
    def sequence_loss(weights, tokens, allowed, sampled, recorded, advantage):
        logits = models.logits(MODEL, weights, tokens[None, :-1])[0] / SAMPLING.temperature
        logprobs = jax.nn.log_softmax(jnp.where(allowed, logits, -1e9))[np.arange(LONGEST - 1), tokens[1:]]
        ratio = jax.lax.stop_gradient(jnp.exp(logprobs - recorded))
        inside = jnp.where(advantage >= 0, (ratio >= 0.5) & (ratio <= 2), (ratio >= 0.4) & (ratio <= 1.5))
        return -jnp.sum(sampled * inside * ratio * advantage * logprobs)

    terms = []
    for sample in samples:
        scale = 1 / (len(samples) * sum(len(s.contexts[0].segments[1].tokens) for s in sample.sequences))
        for sequence in sample.sequences:
            (context,) = sequence.contexts
            prompt, turn = context.segments
            allowed = np.ones((LONGEST - 1, MODEL.vocab_size), bool)
            sampled, recorded = np.zeros((2, LONGEST - 1), np.float32)
            for t, ids in enumerate(np.split(turn.candidates.ids, turn.candidates.offsets[1:-1])):
                place = len(prompt.tokens) - 1 + t
                allowed[place] = np.isin(np.arange(MODEL.vocab_size), ids)
                sampled[place], recorded[place] = scale, turn.logprobs[t]
            tokens = np.pad(context.tokens, (0, LONGEST - len(context.tokens)))
            terms.append(sequence_loss(weights, tokens, allowed, sampled, recorded, sequence.advantage))
    return jax.tree.map(lambda *parts: np.sum(parts, axis=0), *jax.device_get(terms))


@functools.cache
def trainer_on(mesh):
    adamw = optim.OPTIMIZERS["adamw"], optim.OptimizerConfig()
    return Trainer(policy_loss(Execution(mesh)), stale_rollouts()[0], *adamw, 1, mesh)


@pytest.mark.parametrize(
    ("mesh", "split"),
    [
        (MeshConfig(), {"rows": 2, "tokens": 64, "share": False}),
        (MeshConfig(), {"rows": 2, "tokens": 64, "share": True}),
        (MeshConfig(data=2, fsdp=4), {"rows": 8, "tokens": 24, "share": True}),
    ],
    ids=["unshared rows", "shared rows", "short rows on eight devices"],
)
def test_the_gradient_is_that_of_equation_1_however_it_is_split(mesh, split):
    (weights, samples), mesh = stale_rollouts(), make_mesh(mesh)
    weights = jax.device_put(weights, parameter_shardings(weights, mesh))
    trainer = trainer_on(mesh)
    grads, stats = trainer.gradient(weights, BOUNDS, batches(samples, **split))

    loss, expected = plain_gradient()
    assert stats["micro_batches"] > 1
    assert sum(value > 0 for name, value in stats.items() if "clip_ratio" in name) == 4
    np.testing.assert_allclose(stats["loss"], loss, atol=1e-5)
    assert np.abs(expected["embedding"]).max() > 1e-2
    for (path, found), wanted in zip(
        jax.tree.leaves_with_path(grads), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5, err_msg=str(path))
