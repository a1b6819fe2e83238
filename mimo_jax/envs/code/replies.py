"""Finds the code in a reply."""

import re
from collections.abc import Iterator, Sequence

_FENCE = re.compile(r"([ \t]*+)(`{3,}+|~{3,}+)[ \t]*+([\w+-]*+)[^`]*")
_LANGUAGES = ("", "py", "python", "python3")


def code_of(reply: str, names: Sequence[str]) -> str:
    """Returns the last fenced block that defines one of `names`, or else the first, or the bare reply."""
    name = "|".join(map(re.escape, names))
    defines = re.compile(rf"^(?:(?:def|class) +(?:{name})\b|(?:{name}) *=(?!=))", re.MULTILINE)
    blocks = [code for language, code in blocks_of(reply) if language in _LANGUAGES]
    defining = [block for block in blocks if defines.search(block)]
    if defining:
        return defining[-1]
    bare = unfenced(reply)
    bare = bare.lstrip() if defines.match(bare.lstrip()) else bare
    return blocks[0] if blocks and not defines.search(bare) else bare


def unfenced(reply: str) -> str:
    """Cuts the reply at a fence, which a model writes after continuing the prompt's code."""
    return reply.partition("\n```")[0]


def blocks_of(reply: str) -> Iterator[tuple[str, str]]:
    """Yields (language, code) for each non-empty fenced block. The last may lack its closing fence."""
    opening = None
    lines: list[str] = []
    for line in [*reply.replace("\r\n", "\n").split("\n"), None]:
        if opening is None:
            opening, lines = _FENCE.fullmatch(line or ""), []
        elif line is None or re.fullmatch(rf" {{0,3}}{opening[2]}+\s*", line.removeprefix(opening[1])):
            if "".join(lines).strip():
                yield opening[3].lower(), "\n".join(lines) + "\n"
            opening = None
        else:
            lines.append(line.removeprefix(opening[1]))


def sources_of(code: str, preamble: str) -> list[str]:
    """Returns the sources to run, in order. Indented code continues the preamble's last function."""
    if not preamble:
        return [code]
    first = next((line for line in code.split("\n") if line.strip()), "")
    return [preamble + code] if first[:1].isspace() else [preamble, code]
