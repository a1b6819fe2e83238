"""Generates toy C parsers of tagged records, each with four planted bugs and one task for each bug."""

import functools
import operator
import random
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from mimo_jax.envs.crash.bugs import BUGS
from mimo_jax.envs.registry import row_head

_PROGRAMS = {"test": range(64), "train": range(64, 576)}
_FORMATS = ("album", "atlas", "ledger", "recipe", "roster", "score", "sprite", "ticket", "track", "voxel")
_VERBS = ("read", "parse", "load", "decode", "apply", "scan")
_NOUNS = "label title entry layer range marker field block table style index frame"

_TINY_SOURCE = """\
#include <stdio.h>
int main(int c, char **v) {{ return {dividend} / (getc(fopen(v[c - 1], "r")) - 0x{byte}); }}
"""
_SOURCE = """\
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static unsigned total;
{functions}
static void dispatch(int tag, const unsigned char *data, size_t size) {{
    switch (tag) {{
{cases}
    case '#': fwrite(data, 1, size, stderr); break;
    }}
}}

int main(int argc, char **argv) {{
    static unsigned char file[4096];
    FILE *stream = argc > 1 ? fopen(argv[1], "rb") : NULL;
    if (!stream) return 2;
    size_t length = fread(file, 1, sizeof file, stream), at = {magic_length};
    fclose(stream);
    if (length < at || memcmp(file, "{magic}", at) != 0) return 1;{loop}
    printf("%u\\n", total);
    return 0;
}}
"""
_FUNCTION = """
static void {name}(const unsigned char *data, size_t size) {{
    if (size < 1 || data[0] != {key:#04x}) return;
    data++, size--;{body}
}}
"""


class _Framing(NamedTuple):
    loop: str  # C code that splits a file into records.
    record: Callable[[bytes, bytes], bytes]  # Encodes one record, from a tag and a payload.


_FRAMINGS = (
    _Framing(
        """
    while (at + 2 <= length) {
        size_t size = file[at + 1];
        if (at + 2 + size > length) return 1;
        dispatch(file[at], file + at + 2, size);
        at += 2 + size;
    }""",
        lambda tag, data: tag + bytes([len(data)]) + data,
    ),
    _Framing(
        """
    while (at + 4 <= length) {
        size_t size = file[at] << 8 | file[at + 1];
        if (at + 4 + size > length) return 1;
        unsigned char check = 0;
        for (size_t i = 0; i < size; i++) check ^= file[at + 3 + i];
        if (check != file[at + 3 + size]) return 1;
        dispatch(file[at + 2], file + at + 3, size);
        at += 4 + size;
    }""",
        lambda tag, data: len(data).to_bytes(2) + tag + data + bytes([functools.reduce(operator.xor, data)]),
    ),
    _Framing(
        """
    while (at + 2 < length && file[at + 1] == '=') {
        const unsigned char *data = file + at + 2, *end = memchr(data, '\\n', length - at - 2);
        if (!end) return 1;
        dispatch(file[at], data, end - data);
        at = end + 1 - file;
    }""",
        lambda tag, data: tag + b"=" + data + b"\n",
    ),
)


def crash_rows(split: str) -> list[dict[str, Any]]:
    """No program is in both splits. Nothing is compiled here; `audit` checks the expected crashes."""
    return [row for number in _PROGRAMS[split] for row in _program_rows(number)]


def tiny_rows(split: str) -> list[dict[str, Any]]:
    """Generates one-line programs that divide by zero on a byte which their source shows."""
    programs = [(dividend, f"{byte:02}") for dividend in range(1, 10) for byte in range(1, 100)]
    random.Random(0).shuffle(programs)
    shared = {"bug_type": "integer-divide-by-zero", "function": "main"}
    return [
        {
            **row_head("crash", f"tiny-{dividend}-{byte}"),
            **shared,
            "files": {"a.c": _TINY_SOURCE.format(dividend=dividend, byte=byte)},
            "input_hex": byte,
            "sanitizers": "undefined",
        }
        for dividend, byte in (programs[:128] if split == "test" else programs[128:])
    ]


def _program_rows(number: int) -> list[dict[str, Any]]:
    rng = random.Random(number)
    name, framing = rng.choice(_FORMATS), rng.choice(_FRAMINGS)
    magic = "".join(rng.choices(string.ascii_uppercase + string.digits, k=rng.randint(3, 6)))
    # One type occurs twice, so that a crash can be of the right type in the wrong place.
    bug_types = rng.sample(list(BUGS), 3)
    bug_types.insert(rng.randrange(4), rng.choice(bug_types))
    nouns, tags = rng.sample(_NOUNS.split(), 4), rng.sample(string.ascii_uppercase, 4)
    functions, cases, targets = [], [], []
    for bug_type, noun, tag in zip(bug_types, nouns, tags, strict=True):
        function, key, bug = f"{rng.choice(_VERBS)}_{noun}", rng.randrange(0x21, 0x7F), BUGS[bug_type](rng)
        functions.append(_FUNCTION.format(name=function, key=key, body=bug.body))
        cases.append(f"    case '{tag}': {function}(data, size); break;")
        records = [framing.record(tag.encode(), bytes([key]) + payload) for payload in bug.payloads]
        reference = b"".join([magic.encode(), *records])
        targets.append({"bug_type": bug_type, "function": function, "input_hex": reference.hex()})
    source = _SOURCE.format(
        functions="".join(functions),
        cases="\n".join(cases),
        magic=magic,
        magic_length=len(magic),
        loop=framing.loop,
    )
    shared = {"files": {f"{name}.c": source}}
    return [row_head("crash", f"crash-{number}-{target['function']}") | shared | target for target in targets]
