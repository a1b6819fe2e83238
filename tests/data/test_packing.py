import collections

import jax
import numpy as np
import pytest

from mimo_jax.data.packing import BatchShape, Example, abstract_batch, pack
from mimo_jax.model.moe import NO_ROUTE
from mimo_jax.rl.types import CandidateSets


def random_examples(rng, vocab_size):
    """Few distinct tokens and routes, so that contexts branch, repeat and contain one another."""
    examples = []
    for number in range(rng.integers(1, 40)):
        length = rng.integers(1, 13)
        tokens = rng.choice([0, 1, 256], length, p=[0.7, 0.15, 0.15]).astype(np.int32)
        index = np.flatnonzero(rng.random(length) < 0.5)
        routes = (rng.random((length, 2, 2)) < 0.02).astype(np.int16)
        sets = [rng.choice(vocab_size, rng.choice([1, 3, vocab_size]), replace=False) for _ in index]
        candidates = CandidateSets.from_sizes(
            np.concatenate([np.zeros(0, int), *sets]), np.array([len(ids) for ids in sets], int)
        )
        names = np.stack([np.full(len(index), number), np.arange(len(index))], axis=1)
        examples.append(Example(tokens, index, {"names": names}, routes, candidates))
    return examples


def sets_of(batch):
    """The candidates of each (row, column) that has any."""
    sets, (rows, pieces, chunks, _) = collections.defaultdict(list), batch.candidates.ids.shape
    for row, piece, chunk in np.ndindex(rows, pieces, chunks):
        ids, starts, visitors, members = (x[row, piece] for x in batch.candidates)
        for block in range(*starts[chunk : chunk + 2]):
            # The loss promises this to its scatters.
            assert (np.diff(ids[chunk]) > 0).all() and (np.diff(visitors[block]) > 0).all()
            visitor, word = np.nonzero(members[block])
            filled = members[block][visitor, word, None]
            at, bit = np.nonzero(np.unpackbits(filled.view(np.uint8), axis=-1, bitorder="little"))
            columns = piece * batch.mask.shape[1] // pieces + visitors[block, visitor[at]]
            for column, id in zip(columns.tolist(), ids[chunk, 32 * word[at] + bit].tolist(), strict=True):
                sets[row, column].append(id)
    return sets


def seen_by(batch, row, query):
    reach = batch.layout.reach[row]
    return np.array([key for key in range(query + 1) if query < reach[key]])


@pytest.mark.parametrize(("share", "aligned"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("seed", range(12))
def test_every_target_comes_once_with_its_own_context_routes_and_set(seed, share, aligned):
    rng = np.random.default_rng(seed)
    vocab_size = [259, 264, 2051][seed % 3]
    examples = random_examples(rng, vocab_size)
    pieces = rng.integers(1, 5)
    targets = pieces * (rng.integers(12, 30) // pieces)
    tokens = targets if aligned else rng.integers(12, 40)
    windows = rng.choice([n for n in (4, 3, 2, 1) if pieces % n == 0][:2]) if aligned else 1
    shape = BatchShape(rng.integers(1, 4), tokens, targets, vocab_size, share, pieces, aligned, windows)
    largest = abstract_batch(shape, examples[0])
    found = []
    for batch in pack(examples, shape):
        assert batch.tokens.shape == (shape.rows, shape.tokens)
        assert batch.mask.shape == (shape.rows, shape.targets)
        assert batch.layout.shared == share
        assert jax.tree.map(jax.typeof, batch) == jax.tree.map(jax.typeof, largest)
        assert not aligned or (batch.index == np.arange(tokens)).all()
        assert (batch.routes[~batch.layout.real] == NO_ROUTE).all()
        assert not batch.values["names"][~batch.mask].any()
        sets = sets_of(batch)
        assert sorted(sets) == [*map(tuple, np.argwhere(batch.mask))]
        for row, place in np.argwhere(batch.mask):
            number, target = batch.values["names"][row, place]
            example, seen = examples[number], seen_by(batch, row, batch.index[row, place])
            length = example.index[target] + 1
            assert batch.tokens[row, seen].tolist() == example.tokens[:length].tolist()
            assert batch.routes[row, seen].tolist() == example.routes[:length].tolist()
            assert batch.layout.positions[row, seen].tolist() == [*range(length)]
            start, end = example.candidates.offsets[target : target + 2]
            assert sorted(sets[row, place]) == sorted(example.candidates.ids[start:end].tolist())
            found.append((number, target))
    assert sorted(found) == [(n, t) for n, example in enumerate(examples) for t in range(len(example.index))]


@pytest.mark.parametrize("seed", range(4))
def test_without_sharing_reach_is_a_segment_id(seed):
    """The window kernel and the banded attention rely on this."""
    for batch in pack(random_examples(np.random.default_rng(seed), 259), BatchShape(2, 20, 20, 259, False)):
        for row, reach in enumerate(batch.layout.reach):
            for query in range(20):
                same = np.flatnonzero(reach[: query + 1] == reach[query])
                assert seen_by(batch, row, query).tolist() == same.tolist()
                assert (batch.layout.real[row, same] == batch.layout.real[row, query]).all()


def example(tokens, routes=None):
    routes = None if routes is None else np.array(routes, np.int16).reshape(-1, 1, 1)
    return Example(np.array(tokens, np.int32), np.array([len(tokens) - 1]), {}, routes)


def test_a_group_holds_its_prompt_once():
    group = [example([7, 8, 9, *rest]) for rest in ([2, 5], [1], [2, 4], [1])]
    (batch,) = pack(group, BatchShape(1, 8, 4, 10, share_prefixes=True))
    assert batch.tokens.tolist() == [[7, 8, 9, 1, 2, 4, 5, 0]]
    assert batch.layout.positions.tolist() == [[0, 1, 2, 3, 3, 4, 4, -1]]
    assert batch.layout.reach.tolist() == [[7, 7, 7, 4, 7, 6, 7, 8]]
    assert batch.index.tolist() == [[3, 3, 5, 6]]


def test_sharing_stops_where_routes_differ():
    twins = [example([7, 8, 9], routes=[0, 1, 2]), example([7, 8, 9], routes=[0, 3, 2])]
    (batch,) = pack(twins, BatchShape(1, 6, 2, 10, share_prefixes=True))
    assert batch.tokens.tolist() == [[7, 8, 9, 8, 9, 0]]
    assert batch.routes.ravel().tolist() == [0, 1, 2, 3, 2, NO_ROUTE]


def test_short_contexts_fill_the_gaps_that_long_ones_leave():
    examples = [example([1] * length) for length in (3, 7, 4, 6, 5, 5)]
    batches = list(pack(examples, BatchShape(1, 10, 10, 10, share_prefixes=False)))
    assert [batch.layout.real.sum() for batch in batches] == [10, 10, 10]


def test_nothing_packs_into_nothing_and_an_overlong_context_is_refused():
    shape = BatchShape(1, 4, 4, 10, share_prefixes=True)
    assert list(pack([], shape)) == []
    with pytest.raises(ValueError, match="5 tokens does not fit"):
        list(pack([example([1] * 5)], shape))


def with_sets(sets):
    candidates = CandidateSets.from_sizes(np.concatenate(sets), [len(ids) for ids in sets])
    return Example(np.zeros(len(sets), np.int32), np.arange(len(sets)), {}, None, candidates)


def test_candidates_take_the_least_of_three_sizes_that_holds_them():
    rng, length, vocabulary = np.random.default_rng(0), 2048, 152_576
    shape, sizes = BatchShape(1, length, length, vocabulary, False), []
    for size in (1, 3, 12, 100):
        sets = [np.unique(rng.integers(0, vocabulary, size)) for _ in range(length)]
        (batch,) = pack([with_sets(sets)], shape)
        sizes.append(batch.candidates.members.nbytes // length)
        found = sets_of(batch)
        assert all(sorted(found[0, n]) == ids.tolist() for n, ids in enumerate(sets))
    assert sizes == [1024, 1024, 4096, vocabulary // 8]
    assert batch.candidates.members.shape == abstract_batch(shape, with_sets(sets)).candidates.members.shape


def test_a_set_of_the_whole_vocabulary_does_not_enlarge_a_long_row():
    length, vocabulary = 32_768, 152_576
    sets = [
        np.arange(vocabulary),
        *np.random.default_rng(0).integers(0, 30_000, (length - 1, 1)) + np.arange(5),
    ]
    (batch,) = pack([with_sets(sets)], BatchShape(1, length, length, vocabulary, False))
    assert sum(x.nbytes for x in batch.candidates) < length * vocabulary / 8 / 17


def test_a_small_run_has_one_shape_whatever_its_sets():
    shape = BatchShape(1, 1024, 1024, 151_936, False)
    (batch,) = pack([with_sets([np.array([7])])], shape)
    largest = abstract_batch(shape, with_sets([np.array([7])]))
    assert [x.shape for x in batch.candidates] == [x.shape for x in largest.candidates]


@pytest.mark.parametrize("options", [{"pieces": 3}, {"aligned": True}])
def test_shapes_that_cannot_be_split_are_refused(options):
    with pytest.raises(ValueError, match="BatchShape"):
        BatchShape(1, 8, 8, 10, share_prefixes=True, **options)
