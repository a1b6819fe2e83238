"""What is checked before a run loads any weights, and `dry_run`, which does only that."""

import contextlib
from typing import Any

import jax

from mimo_jax import optim, runtime
from mimo_jax.checkpoint import huggingface, store
from mimo_jax.config.files import ConfigSource, load_config
from mimo_jax.config.root import Config
from mimo_jax.data.prompts import render_task
from mimo_jax.errors import about
from mimo_jax.limits import MAX_COMPLETIONS, require_product
from mimo_jax.plugins import blaming
from mimo_jax.rl.types import ONLY_SOURCE
from mimo_jax.sections import to_json
from mimo_jax.training.config_plugins import load_plugins
from mimo_jax.training.planning.memory import check_arrays
from mimo_jax.training.programs import Programs
from mimo_jax.training.setup import Setup, prepare
from mimo_jax.training.task_sources import open_sources


def dry_run(config: ConfigSource) -> dict[str, Any]:
    """Makes every check that a new run would, without loading weights or writing anything.

    Args:
      config: What `load_config` returns, or anything that it takes.

    Returns:
      JSON with the resolved `config` and, for each source, its first rendered prompt and the reward that
      the row's own answer earns. `overlap` has the held-out sets with prompts that occur in training too.

    Raises:
      UserError: For whatever would stop the run before its first step.
    """
    runtime.start()
    config = load_config(config)
    with contextlib.closing(prepare(config)) as setup:
        check_stages(setup)
        tried = {name: _tried(setup, name) for name in setup.sources}
    check_later_runs(config)
    texts = {
        name: [corpus.size for corpus in setup.stage_data[stage.key("text")]]
        for name, stage in config.stages.items()
        if stage.texts()
    }
    if setup.model.folder is not None:
        huggingface.check_params(setup.model.folder, setup.model.card.config)
    shown = {"sources": tried} if config.sources else tried.get(ONLY_SOURCE, {})
    if setup.overlaps:
        shown = shown | {"overlap": {key: each._asdict() for key, each in setup.overlaps.items()}}
    return {"config": to_json(setup.config), **({"text_tokens": texts} if texts else {}), **shown}


def _tried(setup: Setup, source: str) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    if transcripts := setup.transcripts.get(source):
        turns = transcripts[0].contexts[-1].segments
        first_turns = [{"text": setup.tokenizer.spell(turn.tokens), "loss": turn.generated} for turn in turns]
        shown = {"transcripts": len(transcripts), "transcript": first_turns}
    if source not in setup.train:
        return shown
    first, (completion, score) = setup.train[source][0], setup.try_reward(source)
    sizes: dict[Any, Any] = {x.name: len(own) for x, own in setup.held_out.items() if x.source == source}
    return shown | {
        "rows": {"train": len(setup.train[source]), "eval": sizes.pop(None, sizes or 0)},
        "prompt": render_task(first.task, setup.tokenizer),
        "prompt_tokens": len(first.tokens),
        "completion": completion,
        "reward": score.reward,
        "scores": score.scores,
    }


def check_later_runs(config: Config) -> None:
    """Checks the runs under `then`, as far as that is possible before their models exist."""
    for name, run in config.later_runs.items():
        with about(f"then.{name}"):
            load_plugins(run)
            for source in open_sources(run)[0].values():
                source.close()


def check_stages(setup: Setup, start: store.Checkpoint | None = None) -> None:
    """Refuses the rows that a stage cannot pack, and the shapes that its mesh cannot split."""
    config, card, drafter = setup.config, setup.model.card, setup.model.drafter
    held_out = sum(map(len, setup.held_out.values()))
    require_product(MAX_COMPLETIONS, "completions", {"eval.n": config.eval.n, "the held-out tasks": held_out})
    for name, stage in config.stages_from(start.stage if start else None).items():
        model, lengths = config.backbone_in(name, card.config), stage.feed(setup).lengths
        stage.check_start(start.step if start and start.stage == name else 0, drafter)
        teachers = setup.teachers_in(stage)
        programs = Programs(config, model, card.stop_tokens, drafter, setup.mesh, name, lengths, teachers)
        for each in filter(None, (programs, programs.online, *programs.references.values())):
            _ = each.shape
        for each in filter(None, (programs, programs.online)):
            if each.stage.optimizer.name not in optim.OPTIMIZERS:
                _try_optimizer(each)
        check_arrays(programs)
        drafter = programs.trained_drafter or drafter


def _try_optimizer(programs: Programs) -> None:
    """Traces one update of the user's optimizer, on shapes alone."""
    name = programs.stage.optimizer.name
    with blaming(f"optimizer {name} must return a working optax.GradientTransformation:"):
        trainer = programs.trainer
        jax.eval_shape(trainer.apply, trainer.abstract_state, trainer.abstract_grads)
