"""Bugs to plant in generated programs: a C function body over `data` and `size`, and inputs that trigger it.

Memory is accessed through pointers, since UBSan would report a bad index before ASan saw the access.
"""

import random
from collections.abc import Callable
from typing import NamedTuple


class Bug(NamedTuple):
    body: str
    payloads: list[bytes]  # The `data` of each successive call.


def _letters(rng: random.Random, count: int) -> bytes:
    return bytes(rng.choices(b"abcdefghijklmnopqrstuvwxyz", k=count))


def _heap_overflow(rng: random.Random) -> Bug:
    capacity, slack = rng.randrange(8, 48), rng.randrange(1, 8)
    body = f"""
    if (size > {capacity + slack}) return;
    unsigned char *copy = calloc({capacity}, 1);
    memcpy(copy, data, size);
    total += copy[0];
    free(copy);"""
    return Bug(body, [_letters(rng, capacity + slack)])


def _stack_overflow(rng: random.Random) -> Bug:
    capacity = rng.randrange(8, 48)
    body = f"""
    char text[{capacity}], *end = text;
    if (size > sizeof text) return;
    while (size--) *end++ = (char)*data++;
    *end = 0;
    total += strlen(text);"""
    return Bug(body, [_letters(rng, capacity)])


def _global_overflow(rng: random.Random) -> Bug:
    count, first = rng.randrange(5, 25), rng.choice("0Aa")
    body = f"""
    static unsigned counts[{count}] = {{1}};
    if (size < 1 || data[0] < '{first}' || data[0] - '{first}' > {count}) return;
    unsigned *count = counts + (data[0] - '{first}');
    total += ++*count;"""
    return Bug(body, [bytes([ord(first) + count])])


def _use_after_free(rng: random.Random) -> Bug:
    make, drop, use = rng.sample("acdmnorsuwx", 3)
    body = f"""
    static unsigned *cell;
    static int live;
    if (size < 1) return;
    if (data[0] == '{make}' && !live) {{ cell = calloc({rng.randrange(1, 9)}, sizeof *cell); live = 1; }}
    if (data[0] == '{drop}' && live) {{ free(cell); live = 0; }}
    if (data[0] == '{use}' && cell) total += ++*cell;"""
    return Bug(body, [step.encode() for step in (make, drop, use)])


def _double_free(rng: random.Random) -> Bug:
    make, share, drop = rng.sample("acdmnorsuwx", 3)
    body = f"""
    static char *first, *second;
    if (size < 1) return;
    if (data[0] == '{make}' && !first) first = malloc({rng.randrange(8, 64)});
    if (data[0] == '{share}') second = first;
    if (data[0] == '{drop}') {{ free(first); free(second); first = second = NULL; }}"""
    return Bug(body, [step.encode() for step in (make, share, drop)])


def _null_pointer(rng: random.Random) -> Bug:
    count, first = rng.randrange(3, 9), rng.choice("0Aa")
    body = f"""
    static unsigned values[{count}];
    unsigned *found = NULL;
    if (size < 1 || data[0] < '{first}' || data[0] > '{first}' + {count}) return;
    for (int i = 0; i < {count}; i++)
        if (data[0] == '{first}' + i) found = &values[i];
    total += *found;"""
    return Bug(body, [bytes([ord(first) + count])])


def _divide_by_zero(rng: random.Random) -> Bug:
    pair = _letters(rng, 2)
    body = f"""
    if (size < 2) return;
    int parts = data[0] + data[1] - {sum(pair)};
    total += {rng.randrange(100, 9999)} / parts;"""
    return Bug(body, [pair])


def _integer_overflow(rng: random.Random) -> Bug:
    digits = rng.randrange(10, 14)
    body = f"""
    int value = 0;
    if (size != {digits}) return;
    for (size_t i = 0; i < size && data[i] >= '0' && data[i] <= '9'; i++)
        value = value * 10 + (data[i] - '0');
    total += value;"""
    return Bug(body, [bytes(rng.choices(b"3456789", k=digits))])


def _shift_too_far(rng: random.Random) -> Bug:
    first = rng.randrange(40, 90)
    body = f"""
    if (size < 1 || data[0] < {first}) return;
    int bit = data[0] - {first};
    if (bit <= 32) total |= 1u << bit;"""
    return Bug(body, [bytes([first + 32])])


def _bad_index(rng: random.Random) -> Bug:
    count = rng.randrange(4, 16)
    body = f"""
    unsigned slots[{count}] = {{0}};
    if (size < 1) return;
    int slot = data[0] % {count + 1};
    slots[slot] = size;
    total += slots[0];"""
    return Bug(body, [bytes([rng.choice([byte for byte in range(48, 123) if byte % (count + 1) == count])])])


# By the type that the sanitizer reports.
BUGS: dict[str, Callable[[random.Random], Bug]] = {
    "heap-buffer-overflow": _heap_overflow,
    "stack-buffer-overflow": _stack_overflow,
    "global-buffer-overflow": _global_overflow,
    "heap-use-after-free": _use_after_free,
    "double-free": _double_free,
    "null-pointer-use": _null_pointer,
    "integer-divide-by-zero": _divide_by_zero,
    "signed-integer-overflow": _integer_overflow,
    "invalid-shift-exponent": _shift_too_far,
    "out-of-bounds-index": _bad_index,
}
