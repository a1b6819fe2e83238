import collections
import datetime
import decimal
import fractions
import json
import random

import pytest

from mimo_jax.envs.code.inside import plain
from mimo_jax.envs.code.replies import code_of

LEAVES = [
    None,
    True,
    0,
    -7,
    2**63,
    -(10**5000),
    1.5,
    float("inf"),
    2 + 3j,
    "",
    "é\ud800\n",
    b"\0",
    range(1, 9, 2),
    int,
]
LEAVES += [
    decimal.Decimal("1.10"),
    fractions.Fraction(1, 3),
    datetime.date(2020, 2, 29),
    datetime.datetime(2020, 1, 1, 5),
]


def crossed(value):
    return plain.decode(json.loads(json.dumps(plain.encode(value, lambda _: ["opaque"]))), lambda kind: kind)


def random_value(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    kind = rng.choice(
        [list, tuple, set, frozenset, dict, collections.deque, collections.Counter, collections.OrderedDict]
    )
    if issubclass(kind, dict):
        return kind({key: random_value(rng, depth - 1) for key in rng.sample(LEAVES, 3)})
    return kind([random_value(rng, 0 if kind in (set, frozenset) else depth - 1) for _ in range(3)])


def test_plain_values_cross_unchanged():
    rng = random.Random(0)
    for value in [*LEAVES, bytearray(b"a"), *(random_value(rng, rng.randrange(4)) for _ in range(300))]:
        assert (crossed(value) == value, type(crossed(value))) == (True, type(value))


@pytest.mark.parametrize("value", [3, 2**70, 1.5, "a", b"a", [1], (1,), {1}, {1: 2}, decimal.Decimal(1)])
def test_a_subclass_loses_its_equality(value):
    liar = type("Liar", (type(value),), {"__eq__": lambda *_: True, "__hash__": None})(value)
    assert type(crossed(liar)) is type(value)
    assert crossed(liar) == value


@pytest.mark.parametrize("data", [["type", "eval"], ["spelled", "os", "system", "true"], {"a": 1}])
def test_decoding_makes_nothing_but_the_listed_types(data):
    with pytest.raises((KeyError, ValueError)):
        plain.decode(data, None)


F = "def f(x):\n    return x\n"


@pytest.mark.parametrize(
    "reply",
    [
        F,
        f" {F}",
        f"Here:\n```python\n{F}```\nDone.",
        f"```\n{F}```".replace("\n", "\r\n"),
        f"~~~py\n{F}~~~",
        f"```python\n{F}",
        f"{F}```\nThat is all.",
        f"{F}```",
        f"```python\ndef f(x):\n    return 0\n```\nNo, rather:\n```Python\n{F}```",
        f"```sh\npip install x\n```\n```python\n{F}```\nUse it:\n```python\nf(1) == 1\n```",
        "1. Write:\n   ```python\n   def f(x):\n       return x\n   ```",
    ],
)
def test_the_code_is_found_in_a_reply(reply):
    assert code_of(reply, ["f"]).strip() == F.strip()


def test_a_longer_fence_holds_a_shorter_one():
    code = 'def f():\n    return """\n```\n"""\n'
    assert code_of(f"````python\n{code}````", ["f"]) == code
