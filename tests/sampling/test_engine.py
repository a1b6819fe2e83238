"""The real engine against a plain forward pass. Each engine compiles once, and the tests share them."""

import collections
import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy import stats
from support import reference
from support.models import MIMO, engine_for, random_params, randomized

from mimo_jax.errors import UserError
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model.drafter import DrafterConfig, init_drafter
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.moe import NO_ROUTE
from mimo_jax.model.parameters import Precision, parameter_shardings, publish
from mimo_jax.sampling.engine import Counts
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.sampling.state import Spec, Weights

STOP = 2
SMALL = dataclasses.replace(MIMO, layers=("global_dense", "window_moe", "window_moe"))
DRAFTER = DrafterConfig(layers=1, block=4, window=6, taps=2)
SPECULATIVE = Spec(SMALL, Execution(), (STOP,), DRAFTER, block=4)
NUCLEUS = Sampling(24, temperature=0.8, top_p=0.9)
GREEDY = Sampling(24, temperature=0)
# Slots, the longest prompt and the longest completion.
SIZES = {"plain": (3, 150, 40), "speculative": (16, 600, 40), "sharded": (7, 600, 40)}


def weights_of(config, muted=(0, STOP), seed=0):
    """Random weights, under which neither backbone nor drafter ever says a `muted` token.

    Nothing writes to the residual stream's first channel, which stays positive, and so gives the head a bias.
    """
    drafter = randomized(init_drafter.eval_shape(DRAFTER, config, jax.random.key(0)), seed + 1)
    weights = Weights(random_params(config, seed), drafter)
    for path, leaf in jax.tree.leaves_with_path(weights):
        if {"o", "down"} & {key.key for key in path[1:]}:
            leaf[..., 0] = 0
    weights.backbone["embedding"][:, 0] = weights.drafter["mask"][0] = 1
    weights.backbone["head"][list(muted), 0] = -3000
    return weights


def prompt(length, seed=0):
    return np.random.default_rng((length, seed)).integers(MIMO.vocab_size, size=length)


def generate(engine, weights, requests, version=0):
    engine.replica.load(weights)
    engine.restart(version)
    engine.counts = Counts()
    contexts = [context for group in engine.generate(requests) for context in group]
    assert engine.usage[:3] == (0, 0, 0) and len(contexts) == sum(request.n for request in requests)
    return contexts


def completions(contexts):
    return [context.segments[1].tokens.tolist() for context in contexts]


def assert_records_equal_a_full_pass(config, weights, requests, contexts):
    members = [request for request in requests for _ in range(request.n)]
    for request, context in zip(members, contexts, strict=True):
        (given, turn), sampling = context.segments, request.sampling
        np.testing.assert_array_equal(given.tokens, request.prompt)
        assert turn.generated and not given.generated
        full = reference.forward(config, weights.backbone, context.tokens[:-1])
        np.testing.assert_array_equal(context.routes[:-1], full.routes)
        assert (context.routes[-1] == NO_ROUTE).all()

        logits, temperature = full.logits[len(given.tokens) - 1 :], sampling.temperature or 1
        probs = np.stack([reference.filtered(x, temperature, sampling.top_k, sampling.top_p) for x in logits])
        chosen = probs[np.arange(len(probs)), turn.tokens]
        np.testing.assert_allclose(turn.logprobs, np.log(chosen), atol=1e-4)
        entropy = stats.entropy(reference.softmax(logits / temperature), axis=1)
        np.testing.assert_allclose(turn.entropy, entropy, atol=1e-4)
        if sampling.temperature == 0:
            np.testing.assert_array_equal(turn.tokens, logits.argmax(-1))
        if sampling.filtered:
            np.testing.assert_array_equal(turn.candidates.ids, np.nonzero(probs)[1])
            np.testing.assert_array_equal(turn.candidates.sizes, np.count_nonzero(probs, axis=1))
        else:
            assert turn.candidates is None


@pytest.fixture(scope="module")
def plain():
    return engine_for(Spec(MIMO, Execution(), (STOP,)), *SIZES["plain"])


@pytest.fixture(scope="module")
def speculative():
    return engine_for(SPECULATIVE, *SIZES["speculative"])


@pytest.fixture(params=["plain", "speculative"])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def sharded():
    """With the Pallas kernels, whose prefill chunks take their prefix from the ring."""
    execution = Execution(make_mesh(MeshConfig(data=2, expert=2)), kernels="interpret")
    spec = dataclasses.replace(SPECULATIVE, execution=execution)
    return engine_for(spec, *SIZES["sharded"])


def placed_for(engine, weights):
    mesh = engine.spec.execution.mesh
    if mesh is None:
        return weights
    return Weights(*(jax.device_put(tree, parameter_shardings(tree, mesh)) for tree in weights))


@pytest.mark.parametrize("name", ["plain", "speculative", pytest.param("sharded", marks=pytest.mark.slow)])
def test_nothing_compiles_after_the_first_request(name, request, caplog):
    """It comes first, since a later test would find a second program already compiled."""
    engine = request.getfixturevalue(name)
    first, second = (placed_for(engine, weights_of(engine.spec.model, seed=seed)) for seed in (0, 1))
    generate(engine, first, [Request([1, 3], Sampling(1))])
    with jax.log_compiles():
        others = [Request(prompt(70), Sampling(5, 0.5, 0.9, 3), n=5), Request([4, 5], Sampling(2, 0))]
        generate(engine, second, others, version=1)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 0)()
        assert "Compiling" in caplog.text


def test_records_equal_a_full_pass(engine):
    """Prompts around the window of 4, the edges of pages, and the edges of prefill chunks."""
    settings = itertools.cycle([NUCLEUS, Sampling(40), GREEDY, Sampling(19, 1.3, 0.95, 9), Sampling(1)])
    lengths = (1, 3, 4, 5, 9, 150, 2, 16, 17, 18, 33, 64, 65, 66, 129, 1)
    requests = [Request(prompt(length), next(settings), n=2, seed=(length,)) for length in lengths]
    weights = weights_of(engine.spec.model)
    contexts = generate(engine, weights, requests)
    assert_records_equal_a_full_pass(engine.spec.model, weights, requests, contexts)
    budgets = [request.sampling.max_new_tokens for request in requests]
    assert [len(tokens) for tokens in completions(contexts)[::2]] == budgets


def test_a_request_without_replay_gets_the_same_tokens_and_keeps_no_routes_or_sets(engine):
    weights, request = weights_of(engine.spec.model), Request(prompt(5), NUCLEUS)
    (full,), (bare,) = (
        generate(engine, weights, [dataclasses.replace(request, replay=x)]) for x in (True, False)
    )
    assert completions([full]) == completions([bare])
    assert bare.routes is None and bare.segments[1].candidates is None


def test_sequences_end_at_the_stop_token_or_the_budget(engine):
    weights = weights_of(engine.spec.model, muted=range(6, MIMO.vocab_size))
    requests = [Request([5, STOP, 6], Sampling(6, temperature=2, top_k=999), n=50)]
    contexts = generate(engine, weights, requests)
    endings = set()
    for tokens, context in zip(completions(contexts), contexts, strict=True):
        finish = context.segments[1].finish
        assert STOP not in tokens[:-1] and len(context.routes) == len(context.tokens)
        assert finish == ("stop" if tokens[-1] == STOP else "length")
        endings.add((finish, len(tokens)))
    assert {length for finish, length in endings if finish == "length"} == {6}
    assert {("stop", 1), ("stop", 3), ("stop", 6)} <= endings


def test_a_completion_depends_on_its_seed_and_member_alone(engine):
    weights = weights_of(engine.spec.model)
    requests = [Request(prompt(length), NUCLEUS, n=4, seed=(7, length)) for length in (2, 9, 70, 20, 33)]
    groups = np.reshape(completions(generate(engine, weights, requests)), (5, 4, -1))
    assert len(np.unique(groups[0], axis=0)) == 4
    backwards = completions(generate(engine, weights, requests[::-1]))
    np.testing.assert_array_equal(np.reshape(backwards, groups.shape)[::-1], groups)
    alone = [dataclasses.replace(requests[1], n=1, seed=seed) for seed in ((7, 9), (8, 9))]
    same, reseeded = (completions(generate(engine, weights, [request]))[0] for request in alone)
    assert same == groups[1, 0].tolist() != reseeded


def test_large_groups_share_their_prompts_pages(speculative):
    """Neighbouring slots hold one group, two groups, or few live sequences, as members end and start."""
    weights = weights_of(SMALL, muted=range(12, MIMO.vocab_size))
    groups = ((49, 11), (17, 9), (70, 19), (16, 8), (33, 3))
    requests = [Request(prompt(length), Sampling(20), n, seed=(length,)) for length, n in groups]
    contexts = generate(speculative, weights, requests)
    assert len({len(tokens) for tokens in completions(contexts)}) > 5
    assert_records_equal_a_full_pass(SMALL, weights, requests, contexts)


def test_a_groups_prompt_is_prefilled_once(plain):
    before = plain.prefilled
    requests, weights = [Request(prompt(length), Sampling(3), n=8) for length in (70, 21)], weights_of(MIMO)
    assert_records_equal_a_full_pass(MIMO, weights, requests, generate(plain, weights, requests))
    assert plain.prefilled - before == 69 + 20


def test_prompts_that_begin_alike_share_those_pages_and_their_routes():
    config = dataclasses.replace(MIMO, layers=("global_moe",))
    engine, weights = engine_for(Spec(config, Execution(), (STOP,)), 4, 150, 40), weights_of(config)
    prompts = [np.r_[prompt(40), prompt(5, seed)] for seed in range(4)] + [prompt(40)[:32]]
    requests = [Request(tokens, Sampling(30), seed=(seed,)) for seed, tokens in enumerate(prompts)]

    def after_the_first(later, updated=None):
        """Returns their contexts, and how many of their tokens were prefilled."""
        engine.submit(requests[0])
        engine.tick(1)
        if updated:
            engine.replica.load(updated)
            engine.restart(1)
            engine.tick(1)
        before, tickets, ended = engine.prefilled, [*map(engine.submit, later)], {}
        while engine.busy:
            ended |= {update.ticket: update.context for update in engine.tick()}
        return [ended[ticket] for ticket in tickets], engine.prefilled - before

    engine.replica.load(weights)
    contexts, prefilled = after_the_first(requests[2:])
    assert_records_equal_a_full_pass(config, weights, requests[2:], contexts)
    assert prefilled == 2 * (44 - 32) + (31 - 16)
    # The first now replays routes that the new weights would not choose, so it has nothing to share.
    contexts, prefilled = after_the_first(requests[1:2], updated := weights_of(config, seed=1))
    assert_records_equal_a_full_pass(config, updated, requests[1:2], contexts)
    assert prefilled == 44


def test_alternatives_are_the_likeliest_tokens_that_could_be_drawn(engine):
    engine.replica.load(weights := weights_of(engine.spec.model))
    for sampling in (Sampling(5, 0.8, top_k=3), Sampling(5, 0)):
        engine.submit(Request(prompt(7), sampling, alternatives=4))
        (update,) = engine.tick()
        logits = reference.forward(engine.spec.model, weights.backbone, update.context.tokens[:-1]).logits[6:]
        probs = np.stack([reference.filtered(x, sampling.temperature or 1, sampling.top_k) for x in logits])
        np.testing.assert_array_equal(update.alternatives.ids[:, :3], np.argsort(-probs)[:, :3])
        np.testing.assert_allclose(np.exp(update.alternatives.logprobs), -np.sort(-probs)[:, :4], atol=1e-4)


def test_slots_are_refilled_while_a_long_sequence_runs(plain):
    plain.replica.load(weights_of(MIMO))
    long = plain.submit(Request([1], Sampling(40)))
    short = plain.submit(Request([1], Sampling(2), n=20))
    ended = []
    while plain.busy:
        ended += [(update.ticket, update.member) for update in plain.tick() if update.context]
    assert ended == [*((short, member) for member in range(20)), (long, 0)]


def test_new_weights_take_effect_and_tokens_carry_their_version(plain):
    requests = [Request(prompt(9), NUCLEUS)]
    for version in (3, 4):
        weights = weights_of(MIMO, seed=version)
        contexts = generate(plain, weights, requests, version)
        assert contexts[0].segments[1].versions.tolist() == [version] * 24
        assert_records_equal_a_full_pass(MIMO, weights, requests, contexts)
        plain.replica.load(None)


def test_greedy_decoding_survives_a_drafter_that_is_always_wrong(speculative):
    weights, requests = weights_of(SMALL), [Request(prompt(6), GREEDY)]
    weights.drafter["final_norm"]["scale"][:] = 0  # It drafts token 0, which the backbone never says.
    contexts = generate(speculative, weights, requests)
    assert speculative.counts.steps == speculative.counts.emitted == 24
    assert speculative.counts.proposed == 24 * (SPECULATIVE.block - 1)
    assert_records_equal_a_full_pass(SMALL, weights, requests, contexts)


def joint_law(weights, start, temperature, top_p):
    """The probability of each completion of three tokens."""
    law = {(): 1.0}
    for _ in range(3):
        longer = {}
        for prefix, chance in law.items():
            logits = reference.forward(SMALL, weights.backbone, [*start, *prefix]).logits[-1]
            probs = reference.filtered(logits, temperature, top_p=top_p)
            longer |= {(*prefix, token): chance * probs[token] for token in np.flatnonzero(probs).tolist()}
        law = longer
    return law


def test_speculation_leaves_the_joint_distribution_unchanged(speculative):
    weights, start, count = weights_of(SMALL, muted=(0, 1, STOP, *range(7, MIMO.vocab_size))), prompt(6), 2000
    sampling = Sampling(3, temperature=1.5, top_p=0.85)
    contexts = generate(speculative, weights, [Request(start, sampling, count)])
    seen = collections.Counter(map(tuple, completions(contexts)))
    # One step a completion would mean that no draft was rejected, and three that none was accepted.
    assert 1.4 < speculative.counts.steps / count < 2.6

    law = joint_law(weights, start, sampling.temperature, sampling.top_p)
    assert set(seen) <= set(law) and 8 < len(law) < 4**3
    observed, exact = np.array([seen[tokens] for tokens in law]), np.array(list(law.values()))
    assert count * exact.min() > 5
    assert stats.chisquare(observed, count * exact).pvalue > 0.01
    # The test has power: it refuses the law of a temperature that is a fifth lower.
    colder = exact**1.25 / np.sum(exact**1.25)
    assert stats.chisquare(observed, count * colder).pvalue < 1e-4


@pytest.mark.slow
def test_a_mesh_the_kernels_and_fewer_slots_give_the_same_tokens(sharded, speculative):
    weights, sampling = weights_of(SMALL), dataclasses.replace(NUCLEUS, max_new_tokens=8)
    requests = [Request(prompt(length), sampling, n=2, seed=(length,)) for length in (1, 259, 40, 3, 9)]
    requests.append(Request(prompt(35), sampling, n=17))
    contexts = generate(sharded, placed_for(sharded, weights), requests)
    assert completions(contexts) == completions(generate(speculative, weights, requests))
    assert_records_equal_a_full_pass(SMALL, weights, requests, contexts)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_dense_model_in_bfloat16_stays_close(kernels):
    config = dataclasses.replace(MIMO, layers=("window_dense", "global_dense"), tie_embeddings=True)
    weights = Weights(publish(random_params(config), Precision("bfloat16"), Execution()))
    requests = [Request(prompt(length), Sampling(24), n=2) for length in (3, 70)]
    engine = engine_for(Spec(config, Execution(kernels=kernels), precision=Precision("bfloat16")), 4, 70, 24)
    gaps, params = [], from_storage(jax.device_get(weights.backbone))
    for context in generate(engine, weights, requests):
        logits = reference.forward(config, params, context.tokens[:-1]).logits
        assert context.routes is None
        turn = context.segments[1]
        gaps.append(np.log(reference.softmax(logits[-24:])[np.arange(24), turn.tokens]) - turn.logprobs)
    assert 1e-4 < np.abs(gaps).mean() < 0.03 and np.abs(gaps).max() < 0.2


@pytest.mark.parametrize(
    "bad",
    [
        Request([], NUCLEUS),
        Request(prompt(167), NUCLEUS),
        Request([MIMO.vocab_size], NUCLEUS),
        Request([-1], NUCLEUS),
        Request([1], NUCLEUS, n=0),
    ],
    ids=["empty", "too_long", "unknown_token", "negative_token", "no_members"],
)
def test_a_bad_request_is_refused_and_leaves_the_engine_idle(plain, bad):
    with pytest.raises(ValueError, match=r"do not fit|a request needs"):
        generate(plain, weights_of(MIMO), [Request([1], NUCLEUS), bad])
    assert not plain.busy


def test_a_generator_left_half_read_leaves_the_engine_idle(plain):
    plain.replica.load(weights_of(MIMO))
    groups = plain.generate([Request([1], Sampling(2)), Request([1], Sampling(40), n=9)])
    next(groups)
    assert plain.busy
    groups.close()
    assert not plain.busy


@pytest.mark.slow
def test_one_large_group_is_spread_over_all_lanes(sharded):
    sharded.replica.load(placed_for(sharded, weights_of(SMALL)))
    sharded.submit(Request(prompt(5), Sampling(2), n=8))
    assert sorted(update.member for update in sharded.tick()) == list(range(8))


def test_damaged_weights_are_reported(plain):
    weights = weights_of(MIMO)
    weights.backbone["head"][5, 3] = np.nan
    for sampling in (NUCLEUS, GREEDY, Sampling(3)):
        with pytest.raises(UserError, match="logits are not finite"):
            generate(engine_for(plain.spec, *SIZES["plain"]), weights, [Request([1], sampling)])


@pytest.mark.parametrize(
    "setting",
    [{"max_new_tokens": 0}, {"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_k": -1}],
)
def test_impossible_settings_are_named(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        Sampling(**setting)
