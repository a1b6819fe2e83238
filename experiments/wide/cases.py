"""The table of cases. To add one, write its arm, choose a peer or a limit, and give it a line here."""

import dataclasses
import functools
from collections.abc import Callable

from experiments.wide import files, inputs, stages, using
from experiments.wide.jobs import Arm, Done, Job, Maker


@dataclasses.dataclass(frozen=True)
class Rival:
    """A peer does the same job, and its result must agree with ours. A limit only has a rate."""

    name: str
    arm: Arm | None  # None where our own arm gives `least_seconds`.
    is_peer: bool = True
    needs: tuple[Maker, ...] = ()


@dataclasses.dataclass(frozen=True)
class Case:
    unit: str
    ours: Arm
    rival: Rival
    needs: tuple[Maker, ...]  # Its inputs, each after those that it is made from.


_GENERATE = Rival("transformers", using.transformers_generate, needs=(inputs.peer_dtype,))
_SCORE = Rival("transformers", using.transformers_score, needs=(inputs.peer_dtype,))
_MATMUL = Rival("matmul rate", stages.matmul, is_peer=False)
_UPDATES = Rival("its updates alone", None, is_peer=False)
_LOAD = Rival("safetensors", files.safetensors_load)
_COPY = Rival("safetensors", files.safetensors_copy)
_COMPARE = Rival("pandas, SciPy", files.pandas_compare)
_ASKED, _SCORED = (inputs.model, inputs.questions), (inputs.model, inputs.token_rows)
_TRAINED = (inputs.trained,)


def _stage(name: str, rival: Rival = _MATMUL, train: Callable[[str, Job], Done] = stages.train_call) -> Case:
    needs = (inputs.lessons, *[inputs.little_run] * (name in ("distill", "mopd")))
    return Case("GFLOP" if rival is _MATMUL else "tokens", functools.partial(train, name), rival, needs)


def _rows(suffix: str) -> Case:
    peer = Rival("pyarrow", functools.partial(files.arrow_rows, suffix))
    return Case("rows", functools.partial(files.read_rows, suffix), peer, (inputs.chat_files,))


def _held(form: str) -> Case:
    peer = Rival("datasets", functools.partial(files.datasets_rows, form))
    return Case("rows", functools.partial(files.held_rows, form), peer, (inputs.chat_files,))


def _served(route: str) -> Case:
    return Case("tokens", functools.partial(using.serve_endpoint, route), _GENERATE, _ASKED)


def _media(kind: str, unit: str, peer: Rival) -> Case:
    return Case(unit, functools.partial(files.prepare_media, kind), peer, (inputs.media,))


CASES = {
    "train audio_tokenizer, call": _stage("audio_tokenizer", _UPDATES),
    "train pretrain, call": _stage("pretrain"),
    "train omni, call": _stage("omni"),
    "train midtrain, call": _stage("midtrain"),
    "train sft, call": _stage("sft"),
    "train sft, command": _stage("sft", train=stages.train_command),
    "train distill, call": _stage("distill"),
    "train draft, call": _stage("draft", _UPDATES),
    "train rl, call": _stage("rl"),
    "train rl, own loop": _stage("rl", train=stages.train_by_hand),
    "train mopd, call": _stage("mopd"),
    "sample, call": Case("tokens", using.sample_call, _GENERATE, _ASKED),
    "sample, command": Case("tokens", using.sample_command, _GENERATE, _ASKED),
    "sample, loaded": Case("tokens", using.sample_loaded, _GENERATE, _ASKED),
    "sample Qwen3-MoE, loaded": Case(
        "tokens",
        functools.partial(using.sample_loaded, maker=inputs.moe_model),
        dataclasses.replace(
            _GENERATE, arm=functools.partial(using.transformers_generate, maker=inputs.moe_model)
        ),
        (*_ASKED, inputs.moe_model),
    ),
    "eval, call": Case("tokens", using.eval_call, _GENERATE, _ASKED),
    "eval, command": Case("tokens", using.eval_command, _GENERATE, _ASKED),
    "eval, loaded": Case("tokens", using.eval_loaded, _GENERATE, _ASKED),
    "eval of two, command": Case(
        "tokens",
        using.eval_against,
        dataclasses.replace(_GENERATE, arm=using.transformers_generate_twice),
        _ASKED,
    ),
    "serve, chat": _served("chat/completions"),
    "serve, Responses": _served("responses"),
    "serve, Messages": _served("messages"),
    "score, call": Case("tokens", using.score_call, _SCORE, _SCORED),
    "score, command": Case("tokens", using.score_command, _SCORE, _SCORED),
    "score, loaded": Case("tokens", using.score_loaded, _SCORE, _SCORED),
    "compare, call": Case("tasks", files.compare_call, _COMPARE, (inputs.answer_files,)),
    "compare, command": Case("tasks", files.compare_command, _COMPARE, (inputs.answer_files,)),
    "agent's turns, endpoint": Case(
        "turns",
        using.agent_turns,
        Rival("the bare engine", using.engine_turns, is_peer=False),
        (inputs.questions, inputs.little_run),
    ),
    "verify code": Case("tasks", files.verify, Rival("python -c", files.verify_bare), (inputs.functions,)),
    "export, call": Case("MB", files.export_call, _COPY, _TRAINED),
    "export, command": Case("MB", files.export_command, _COPY, _TRAINED),
    "load a folder": Case("MB", functools.partial(files.load_weights, "export"), _LOAD, _TRAINED),
    "load a checkpoint": Case("MB", functools.partial(files.load_weights, "run"), _LOAD, _TRAINED),
    "save a checkpoint": Case(
        "MB", files.save_checkpoint, Rival("safetensors", files.safetensors_save), _TRAINED
    ),
    "read JSONL": _rows("jsonl"),
    "read Parquet": _rows("parquet"),
    "read CSV": _rows("csv"),
    "read a list": _held("list"),
    "read a DataFrame": _held("DataFrame"),
    "read a Dataset": _held("Dataset"),
    "encode chats": Case(
        "chats",
        using.encode_prompts,
        Rival("transformers", using.transformers_prompts),
        (inputs.model, inputs.many_questions),
    ),
    "encode a corpus": Case(
        "tokens",
        files.tokenize_corpus,
        Rival("tokenizers", files.tokenizers_corpus),
        (inputs.model, inputs.prose),
    ),
    "prepare an image": _media("image", "megapixels", Rival("Pillow", files.pillow_image)),
    "prepare a video": _media("video", "frames", Rival("PyAV, Pillow", files.pyav_video)),
    "prepare a sound": _media("audio", "seconds", Rival("PyAV, transformers", files.pyav_audio)),
}
