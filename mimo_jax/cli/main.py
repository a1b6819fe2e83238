"""`mimo-jax COMMAND --flag=value…`: a user's mistake is one line on standard error, and status 1."""

import importlib.metadata
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags

import mimo_jax
from mimo_jax.cli import tasks, workbench_flags
from mimo_jax.cli.commands import COMMANDS, FLAGS, Command, Invocation
from mimo_jax.cli.flag_kinds import SWITCH, TEXT, WHOLE, Flags
from mimo_jax.cluster.preemption import Terminated
from mimo_jax.device_memory import naming_remedies
from mimo_jax.errors import InfrastructureError, UserError, suggest

_HELP = {"-h", "--help", "--helpfull", "--helpshort"}
_OVERRIDE = "config."
# These act before a command does: JAX must learn of the other processes first.
_HOST_FLAGS: Flags = {
    "distributed": (SWITCH, "Join the other hosts of a TPU slice or a Slurm job."),
    "coordinator": (TEXT, "Or join by hand: HOST:PORT of process 0,"),
    "processes": (WHOLE, "how many processes there are,"),
    "process_id": (WHOLE, "and which this one is, from 0."),
}
_COMMANDS = COMMANDS | tasks.COMMANDS


def _flags_of(name: str) -> Flags:
    """The flags that the command's help lists one by one."""
    command = _COMMANDS[name]
    described = {**FLAGS, **command.flags}
    own = {flag: described[flag] for flag in command.required + command.optional}
    return own | (_HOST_FLAGS if name == "train" else workbench_flags.FLAGS if command.workbench else {})


def _under(group: str) -> dict[str, str]:
    """The subcommands of a group, with their summaries."""
    summaries = {name: command.summary for name, command in _COMMANDS.items()} | tasks.GROUPS
    return {
        name.rpartition(" ")[2]: text for name, text in summaries.items() if name.rpartition(" ")[0] == group
    }


def _name(arguments: Sequence[str]) -> str:
    """The command or group of commands that the arguments begin with. "" is the group of all."""
    words: list[str] = []
    for word in arguments:
        if word not in _under(" ".join(words)):
            break
        words.append(word)
    return " ".join(words)


def _connect(given: dict[str, Any]) -> None:
    """Joins the other hosts if the flags ask for it, and removes those flags from `given`."""
    options = {flag: given.pop(flag) for flag in _HOST_FLAGS if flag in given}
    if options.pop("distributed", False) or options:
        mimo_jax.connect(**options)


def _usage(name: str) -> str:
    if name not in _COMMANDS:
        start, width = f"mimo-jax {name}".rstrip(), max(map(len, _under(name))) + 2
        listed = "\n".join(f"  {word:<{width}}{summary}" for word, summary in _under(name).items())
        more = f"{start} COMMAND --help lists its flags."
        more += "" if name else " mimo-jax --version prints the version."
        return f"Usage: {start} COMMAND [--flag=value…]\n\n{listed}\n\n{more}"
    command = _COMMANDS[name]
    words = ["Usage: mimo-jax", name, *(f"--{flag}=…" for flag in command.required), command.operands]
    lines = [f"  --{flag:<15} {help}" for flag, (_, help) in _flags_of(name).items()]
    if command.workbench:
        sections = workbench_flags.describe_sections()
        lines += ["", "And as in a training config:", *(f"  {line}" for line in sections)]
    return "\n".join([" ".join(words).rstrip(), "", command.summary, "", *lines])


def _split_overrides(arguments: Sequence[str], prefixes: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out `--PREFIX.KEY=VALUE`, `--PREFIX.KEY VALUE`, and `--[no]PREFIX.KEY` for a switch."""
    rest, overrides, queue = [], {}, list(arguments)
    while queue:
        argument = queue.pop(0)
        if argument.startswith(tuple(f"--no{prefix}" for prefix in prefixes)):
            overrides[argument.removeprefix("--no")] = "false"
        elif argument.startswith(tuple(f"--{prefix}" for prefix in prefixes)):
            key, equals, value = argument.removeprefix("--").partition("=")
            if not equals:
                value = queue.pop(0) if queue and not queue[0].startswith("--") else "true"
            overrides[key] = value
        else:
            rest.append(argument)
    return rest, {key.removeprefix(_OVERRIDE): value for key, value in overrides.items()}


def _parse(name: str, command: Command, arguments: Sequence[str]) -> Invocation:
    known, values = _flags_of(name), flags.FlagValues()
    prefixes = [_OVERRIDE] if "config" in known else []
    if command.workbench:
        known |= workbench_flags.section_flags()
        prefixes += workbench_flags.OPEN_SECTIONS
    for flag, (define, help) in known.items():
        define(flag, None, help, flag_values=values)
    try:
        arguments = values.read_flags_from_files(list(arguments), force_gnu=True)
        arguments, overrides = _split_overrides(arguments, prefixes)
        operands = values([name, *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        raise UserError(f"{name} has no flag --{error.flagname}; {suggest(error.flagname, known)}") from error
    except flags.Error as error:
        raise UserError(str(error)) from error
    if operands and not command.operands:
        raise UserError(f"{name} does not take {operands[0]!r}; write flags as --name=value")
    given = {flag: values[flag].value for flag in known if values[flag].value is not None}
    if missing := [flag for flag in command.required if not given.get(flag)]:
        raise UserError(f"{name} needs --{missing[0]}: {known[missing[0]][1]}")
    return Invocation(given, overrides, operands)


def main(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    if [*arguments] == ["--version"]:
        print(f"mimo-jax {importlib.metadata.version('mimo-jax')}")
        return 0
    if not arguments or arguments[0] == "help":
        arguments = [*arguments[1:], "--help"]
    name = _name(arguments)
    rest = arguments[len(name.split()) :]
    if _HELP.intersection(rest) or (name not in _COMMANDS and not rest):
        print(_usage(name))
        return 0
    try:
        if name not in _COMMANDS:
            unknown = f"{name} {rest[0]}".lstrip()
            raise UserError(f"unknown command {unknown!r}; {suggest(rest[0], _under(name))}")
        call = _parse(name, _COMMANDS[name], rest)
        _connect(call.flags)
        with naming_remedies(name):
            return _COMMANDS[name].run(call) or 0
    except (UserError, InfrastructureError) as error:
        print(f"mimo-jax: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except Terminated:
        return 0
    except KeyboardInterrupt:
        resumes = " The same command resumes." if name in ("train", "ablate") else ""
        print(f"Interrupted.{resumes}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # Such as `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can show what a model writes.
    flags.FLAGS.mark_as_parsed()  # Grain and Orbax read absl flags of their own.
    sys.exit(main(sys.argv[1:]))
