"""The functions behind the commands. Each loads its model for one call, at that call's sizes."""

from collections.abc import Iterator, Mapping
from typing import Any

from mimo_jax.data.inputs import Inputs
from mimo_jax.inference.completions import completions
from mimo_jax.inference.evaluation import Sets, evaluated
from mimo_jax.inference.exporting import write_folder
from mimo_jax.inference.model import Model, baseline
from mimo_jax.inference.opened import Opened, Path
from mimo_jax.inference.scoring import scores
from mimo_jax.inference.signatures import options_of, with_options_of
from mimo_jax.loaded.stored import DTYPE


def _opened(model: Path, options: dict[str, Any]) -> Opened:
    """Takes the options of loading out of `options`."""
    return Opened(model, **{name: options.pop(name) for name in options_of(Opened) if name in options})


@with_options_of(completions, Opened)
def sample(model: Path, inputs: Inputs, **options: Any) -> Iterator[dict[str, Any]]:
    """Yields the completions of `Model.sample` as they come, with its options and those of `load_model`.

    Here a lone string as `inputs` names a file.
    """
    opened = _opened(model, options)
    yield from completions(opened, inputs, **options)


@with_options_of(scores)
def score(
    model: Path, inputs: Inputs, *, dtype: str = DTYPE, mesh: Mapping[str, int] | None = None, **options: Any
) -> Iterator[dict[str, Any]]:
    """Yields the rows of `Model.score` as they come, with its options and those of `load_model`.

    Here a lone string as `inputs` names a file.
    """
    yield from scores(Opened(model, dtype=dtype, mesh=mesh), inputs, **options)


@with_options_of(evaluated, Opened)
def evaluate(
    model: Path, data: Sets, *, against: Path | Model | None = None, **options: Any
) -> dict[str, Any]:
    """Measures a pass rate as `Model.evaluate` does, with its options and those of `load_model`.

    With `against`, only one of the two models is in memory at a time.
    """
    opened = _opened(model, options)
    return evaluated(opened, data, baseline(opened, against), **options)


@with_options_of(write_folder)
def export(model: Path, out: Path, **options: Any) -> None:
    """Writes a Hugging Face folder as `Model.export` does, with its options. It loads no whole model."""
    write_folder(Opened(model).source, out, **options)
