"""What is checked before a run loads any weights, and `dry_run`, which does only that."""

import contextlib
from typing import Any

import jax

from mimo_jax import optim, runtime
from mimo_jax.checkpoint import huggingface, store
from mimo_jax.data.prompts import render_task
from mimo_jax.errors import UserError, about
from mimo_jax.limits import MAX_COMPLETIONS, require_product
from mimo_jax.plugins import describe_error
from mimo_jax.rl.types import ONLY_SOURCE
from mimo_jax.training import replay
from mimo_jax.training.config import Config
from mimo_jax.training.config_files import ConfigSource, load_config, to_json
from mimo_jax.training.config_plugins import load_plugins
from mimo_jax.training.planning.memory import check_arrays
from mimo_jax.training.programs import Programs
from mimo_jax.training.setup import Setup, prepare
from mimo_jax.training.stage_table import STAGES, stages_ahead
from mimo_jax.training.task_sources import open_sources
from mimo_jax.training.worker import references_of


def dry_run(config: ConfigSource) -> dict[str, Any]:
    """Checks all that a new run would. Returns the resolved config, a rendered prompt and its reward."""
    runtime.start()
    config = load_config(config)
    with contextlib.closing(prepare(config)) as setup:
        check_stages(setup)
        check_replay(config, None)
        tried = {name: _tried(setup, name) for name in setup.sources}
    check_later_runs(config)
    texts = {stage: [corpus.size for corpus in own] for stage, own in setup.corpora.items()}
    if setup.model.folder is not None:
        huggingface.check_params(setup.model.folder, setup.model.card.config)
    shown = {"sources": tried} if config.sources else tried.get(ONLY_SOURCE, {})
    return {"config": to_json(config), **({"text_tokens": texts} if texts else {}), **shown}


def _tried(setup: Setup, source: str) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    if transcripts := setup.transcripts.get(source):
        turns = transcripts[0].contexts[-1].segments
        first_turns = [{"text": setup.tokenizer.spell(turn.tokens), "loss": turn.generated} for turn in turns]
        shown = {"transcripts": len(transcripts), "transcript": first_turns}
    if source not in setup.train:
        return shown
    first, (completion, score) = setup.train[source][0], setup.try_reward(source)
    return shown | {
        "rows": {"train": len(setup.train[source]), "eval": len(setup.held_out.get(source, ()))},
        "prompt": render_task(first.task, setup.tokenizer),
        "prompt_tokens": len(first.tokens),
        "completion": completion,
        "reward": score.reward,
        "scores": score.scores,
    }


def check_later_runs(config: Config) -> None:
    """As far as that is possible before their models exist."""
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
    for name in stages_ahead(start, config):
        model, lengths = config.backbone_in(name, card.config), STAGES[name](setup).lengths
        if (
            name in config.text_stages
            and config.options(name).mtp_weight
            and drafter
            and drafter.kind != "mtp"
        ):
            raise UserError(
                f"{name}.mtp_weight would replace the model's DFlash drafter with a new MTP; set it to 0,"
                " or remove dflash/ from a release's folder to train its own MTP layers"
            )
        teachers = references_of(setup.teachers_in(name), config)
        programs = Programs(config, model, card.stop_tokens, drafter, setup.mesh, name, lengths, teachers)
        for each in filter(None, (programs, programs.online, *programs.references.values())):
            _ = each.shape
        for each in filter(None, (programs, programs.online)):
            if each.optimizer.name not in optim.OPTIMIZERS:
                _try_optimizer(each)
        check_arrays(programs)
        drafter = programs.trained_drafter or drafter


def check_replay(config: Config, start: store.Checkpoint | None) -> None:
    if config.steps and config.mixer.replay and not (start and start.stage == "rl" and start.step):
        replay.first_folder(config.mixer.replay)


def _try_optimizer(programs: Programs) -> None:
    """Traces one update of the user's optimizer, on shapes alone."""
    try:
        trainer = programs.trainer
        jax.eval_shape(trainer.apply, trainer.abstract_state, trainer.abstract_state.masters)
    except Exception as error:
        raise UserError(
            f"optimizer {programs.optimizer.name} must return a working optax.GradientTransformation:"
            f" {describe_error(error)}"
        ) from error
