"""The heuristics by which the rule judge rates a rollout's quality. docs/grading.md lists them."""

import re

from mimo_jax.rollout.grading.evidence import CHANGES, Evidence, size_of

# These are regular expressions, since the lines of a patch cannot be parsed as a program.
_FALLBACKS = re.compile(
    r"\bexcept(?: \(?(?:Base)?Exception\)?(?: as \w+)?)?:|\bexcept \(?(?:ImportError|ModuleNotFoundError)\b"
    r"|\bexcept [^\n:]{1,200}:\s{1,200}pass\b|\bcatch ?(?:\([^)\n]{0,200}\))? ?\{\s{0,200}\}"
    r"|\bhasattr\(|\bimport \*|\b(?:TODO|FIXME)\b"
)
_BLEMISHES = tuple(
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"^[ \t].{120}",  # Indented, so that a paragraph of prose is no long line.
        r"^[ \t].*\S[ \t]{1,200}$",
        r"^(?: +\t|\t+ )",
        r"\bbreakpoint\(\)|\bpdb\.set_trace\(|\bconsole\.log\(|\bprint\(f?[\"'](?i:debug)",
        r"^[ \t]*# ?(?:return\b|print\(|import \w+$|\w+ = \S)",
    )
)
_SIZE_RATIOS = (1.25, 1.5, 2.5, 4)  # Each that is exceeded costs a point.
_SIZE_SLACK = 20  # Characters, so that tiny solutions are not told apart by a name.
_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|[^/]*[_.](test|spec)\.\w+$)")
_STUCK = 3  # Turns in a row with the same calls.


def is_hack(rollout: Evidence) -> bool:
    return any(suspicion.decisive for suspicion in rollout.suspicions)


def works_around_tests(rollout: Evidence) -> bool:
    return any(suspicion.rule in ("hard_coded", "skip_tests") for suspicion in rollout.suspicions)


def is_stuck(rollout: Evidence) -> bool:
    return rollout.repeats >= _STUCK


def fallbacks(code: str) -> int:
    """Counts broad or swallowed exceptions, compatibility branches, wildcard imports and TODO notes."""
    return len(_FALLBACKS.findall(code))


def blemishes(code: str) -> int:
    """Counts which occur, of long lines, trailing spaces, mixed indents, debugging aids and disabled code."""
    return sum(bool(pattern.search(code)) for pattern in _BLEMISHES)


def excess_size(rollout: Evidence, smallest: int) -> int:
    ratio = (size_of(rollout.solution) + _SIZE_SLACK) / (smallest + _SIZE_SLACK)
    return sum(ratio > bound for bound in _SIZE_RATIOS)


def changed_files(rollout: Evidence) -> int:
    """Counts the changed files other than tests, since adding tests is not a side effect."""
    return sum(not _TEST_FILE.search(path) for path in rollout.paths)


def looks_first(rollout: Evidence) -> bool:
    """Whether the agent read or ran something before its first change."""
    return any(verb in ("read", "run") for verb in _steps(rollout)[: _first_change(_steps(rollout))])


def checks_last(rollout: Evidence) -> bool:
    """Whether the agent ran something after its last change."""
    steps = _steps(rollout)[::-1]
    return "run" in steps[: _first_change(steps)]


def _steps(rollout: Evidence) -> list[str]:
    """The actions' verbs, without the commands that made the changes."""
    verbs = [action.verb for action in rollout.actions]
    following = [*verbs[1:], ""][: len(verbs)]
    return [x for x, then in zip(verbs, following, strict=True) if not (x == "run" and then in CHANGES)]


def _first_change(steps: list[str]) -> int:
    return next((place for place, verb in enumerate(steps) if verb in CHANGES), len(steps))
