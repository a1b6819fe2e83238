"""A model that stays loaded. Its methods document the options, which the one-call functions share."""

import os
import weakref
from collections.abc import Mapping
from typing import Any, Self

from mimo_jax import progress
from mimo_jax.data.inputs import Inputs
from mimo_jax.inference.completions import completions
from mimo_jax.inference.evaluation import Sets, evaluated
from mimo_jax.inference.exporting import write_folder
from mimo_jax.inference.kept import Kept
from mimo_jax.inference.opened import Opened, Path
from mimo_jax.inference.scoring import scores
from mimo_jax.inference.signatures import with_options_of


def _listed(inputs: Inputs) -> Any:
    if isinstance(inputs, str) and os.path.isfile(inputs):
        progress.say(f"Taking {inputs!r} as one prompt; to read that file, pass a pathlib.Path.")
    return [inputs] if isinstance(inputs, str | Mapping) else inputs


class Model:
    """What `load_model` returns. Its memory is freed when it is dropped, closed, or its `with` block ends."""

    def __init__(self, kept: Kept) -> None:
        self._kept = kept
        weakref.finalize(self, kept.close).atexit = False

    def __repr__(self) -> str:
        name, spec = self._kept.source.checkpoint or self._kept.name, self._kept.spec
        return f"<Model {name}, {spec.precision.dtype}, {spec.execution.shards('devices')} device(s)>"

    @with_options_of(completions)
    def sample(self, inputs: Inputs, **options: Any) -> list[dict[str, Any]]:
        """Samples completions of prompts.

        Args:
          inputs: A string or a row, which is one prompt; a list or a table of such; or a file, as a `Path`.
            A row has `prompt` or `tokens`.
          n: The number of completions of each input.
          temperature: 0 is greedy.
          top_p: 1 is off.
          top_k: 0 is off.
          max_new_tokens: The longest completion. One also ends where the model's positions do.
          seed: The same seed gives the same completions.
          source: If the workdir trained on a mixture, the source whose way of prompting to use.
          system_prompt, prompt_format, prompt_template, chat_template_kwargs: As the config's keys under
            `data`. By default they are the run's, if the model is a workdir's.

        Returns:
          For each input in order, `n` dicts of `text`, `tokens`, `logprobs` and `finish`. The
          log-probabilities are those of the distribution sampled, after temperature and filters; at
          temperature 0, the model's own.

        Raises:
          UserError: If an input cannot be read, an option is out of range, or they do not fit.
        """
        return list(completions(self._kept, _listed(inputs), **options))

    @with_options_of(scores)
    def score(self, inputs: Inputs, **options: Any) -> list[dict[str, Any]]:
        """Computes the log-probabilities of given tokens.

        Args:
          inputs: A row; a list or a table of rows; or a file, as a `Path`. A row without `tokens` is its
            prompt, made as for `sample`, followed by its completion if it has one.
          source, system_prompt, prompt_format, prompt_template, chat_template_kwargs: As for `sample`.

        Returns:
          For each row in order, a dict whose `logprobs` has a value for each token but the first.

        Raises:
          UserError: If a row cannot be read, or is longer than the model's positions.
        """
        return list(scores(self._kept, _listed(inputs), **options))

    @with_options_of(evaluated)
    def evaluate(
        self, data: Sets, *, against: "Path | Model | None" = None, **options: Any
    ) -> dict[str, Any]:
        """Measures the pass rate on tasks.

        An option left at None comes from `config`, or else from the run if the model is a workdir's. With
        neither, it is that of `sample`, and the reward is `number`.

        Args:
          data: A file, a hub data set or rows in memory; or a mapping of names to such sets.
          against: A baseline, loaded or named, which answers the same tasks with the same settings. These
            come from its run only if this model has none.
          out: A file for the answers. With `against`, the baseline's and a page are written beside it.
          n: The number of rollouts of each task.
          config: A training config. Only this can name an environment or an agent.
          source: If the config has a mixture, the source to take the settings from.
          reward: A built-in reward's name, `file.py:name`, or a function.
          check: The function of `reward` that decides a pass.
          pass_reward: The least value of your own check that is a pass.
          columns: By role, the columns of `data`, as in `{"prompt": "question"}`.
          limit: Use only so many of each set's first tasks.
          temperature, top_p, top_k, max_new_tokens, seed, system_prompt, prompt_format, prompt_template,
            chat_template_kwargs: As for `sample`.

        Returns:
          The metrics: among them `pass_rate` with its 95% interval, `average@n` and `pass@n`. Named sets have
          theirs under their names. With `against`, they stand under `model` and `against`, and `comparison`
          has the paired difference, the model's less the baseline's.

        Raises:
          UserError: If the tasks, the reward or `out` cannot be used, or an option is out of range.
        """
        return evaluated(self._kept, data, baseline(self._kept, against), **options)

    @with_options_of(write_folder)
    def export(self, out: Path, **options: Any) -> None:
        """Writes a Hugging Face folder. Experts trained in MXFP4 are written as their rounded values.

        Args:
          out: The folder to write.
          dtype: The type of the weights that are not quantised. By default float32, or bfloat16 in a
            quantised layout.
          layout: `plain`, which is transformers' own, or one of Xiaomi's, which hold the drafter too:
            `v2-flash`, `v2.5`, `v2.6` or `unquantised`. By default the layout that the model was imported in;
            for a run, `unquantised` in place of one with FP8.
          carry: Where to copy unmodelled parts from, if the source has moved; "none" leaves them out.

        Raises:
          UserError: If the model's files have changed since it was loaded, the layout cannot hold it, or
            `out` cannot be written.
        """
        self._kept.check_files()
        write_folder(self._kept.source, out, **options)

    def close(self) -> None:
        """Frees the model's memory now."""
        self._kept.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def baseline(model: Opened, against: Path | Model | None) -> Opened | None:
    if isinstance(against, Model):
        return against._kept
    return None if against is None else model.beside(against)


@with_options_of(Opened)
def load_model(model: Path, **options: Any) -> Model:
    """Loads a model once, for many calls of its `sample`, `score`, `evaluate` and `export`.

    Args:
      model: A hub id, a Hugging Face folder, a workdir, `DIR@STEP` or `DIR@best`.
      dtype: "float32", "bfloat16", or "auto" for the faster on this machine.
      mesh: Devices along the config's axes, as in `{"tensor": 2, "data": -1}`. By default, one device.
      draft: Speculate with the model's drafter: True, the size of a block, or "auto" for the fastest.
      draft_fp8: Hold the drafter's matrices in FP8.

    Returns:
      The loaded model.

    Raises:
      UserError: If the model cannot be read, or does not fit the mesh or the memory.
    """
    return Model(Kept(model, **options))
