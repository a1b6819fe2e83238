"""The most that a count or a size may be, in a config, a flag or an argument. docs/limits.md lists them.

Each lies far above real use. It is there so that a slip of a few zeros is refused at once, before lists
or arrays of that size are made. Whether the rest fits the machine is for the memory checks to say.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from mimo_jax.errors import UserError, require_at_least

MAX_COMPLETIONS = 1 << 24  # That one command or one evaluation asks for.
MAX_STEP_ROLLOUTS = 1 << 20
MAX_STEP_TOKENS = 1 << 28  # Of a step on plain text.
MAX_DEVICE_TOKENS = 1 << 21  # Of a micro-batch.
MAX_INT32 = (1 << 31) - 1

# A name means the same wherever it stands. One that is not here only caps or schedules something, and
# costs nothing however large it is.
_NAMES = {
    1 << 10: "epochs staleness newton_schulz_steps reruns rounds",
    1 << 12: "layers heads kv_heads key_heads value_heads taps conv_taps block draft_block actors workers"
    " patch frames merge group bands",
    (1 << 15) - 1: "experts",  # Routes are stored in 16 bits.
    1 << 16: "n group_size rollouts rows rank max_media processes"
    " qk_dim v_dim head_dim key_dim value_dim fft hop",
    1 << 18: "batch slots min_slots",
    10**6: "seconds stall_seconds silent_seconds",  # Some of the system's timers overflow at 25 days.
    1 << 20: "prompts minibatches max_queue concurrency graders count"
    " width ffn_width decoder_width codebooks sample_rate segment max_frames",
    1 << 24: "tokens length max_new_tokens context_tokens anchors vocab_size vocabulary merges",
    MAX_INT32: "steps warmup top_k window max_prompt_tokens max_positions original_max_positions"
    " mxfp4_exponent_span min_pixels max_pixels max_video_pixels memory_mib disk_mib output_bytes",
    1 << 36: "cache_tokens",
}
MOST = {name: most for most, names in _NAMES.items() for name in names.split()}
MAX_HOSTS = MOST["processes"]


def require_at_most(most: int, name: str, value: float) -> None:
    if value > most:
        raise UserError(f"{name} must be at most {most:,}; got {value}")


def require_counts(least: int, /, **values: int | None) -> None:
    """Refuses arguments below `least`, or above the limits of their names. None passes."""
    require_at_least(least, **values)
    for name, value in values.items():
        if value is not None:
            require_at_most(MOST[name], name, value)


def require_product(most: int, what: str, factors: Mapping[str, int]) -> None:
    """`what` says what the product counts, and `factors` are by the names that the user knows."""
    if (product := math.prod(factors.values())) > most:
        terms = " × ".join(f"{name} ({value:,})" for name, value in factors.items())
        raise UserError(f"{terms} makes {product:,} {what}, and the limit is {most:,}; lower one of them")


def check_sizes(section: Any, prefix: str = "") -> None:
    """Holds the numbers of a config, and of all its sections, to the limits of their names."""
    for field in dataclasses.fields(section):
        value, key, most = getattr(section, field.name), prefix + field.name, MOST.get(field.name)
        if dataclasses.is_dataclass(value) and not callable(value):  # A reward may be a dataclass too.
            check_sizes(value, f"{key}.")
        elif field.name in ("sources", "penalties"):
            for name, own in value.items():
                if own is not None:
                    check_sizes(own, f"{key}.{name}.")
        elif most and isinstance(value, int | float):
            require_at_most(most, key, value)
        elif most and isinstance(value, tuple):  # The kinds of the layers, or the sizes of the codebooks.
            require_at_most(MOST["layers"], f"the length of {key}", len(value))
            require_at_most(most, key, max((size for size in value if isinstance(size, int)), default=0))
