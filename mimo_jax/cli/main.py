"""`mimo-jax COMMAND --flag=value…`: a user's mistake is one line on standard error, and status 1."""

import io
import os
import sys
from collections.abc import Sequence

from absl import flags

from mimo_jax.cli.commands import COMMANDS, FLAGS, Command, Invocation
from mimo_jax.errors import UserError, suggest

_HELP = {"-h", "--help", "--helpfull", "--helpshort"}
_OVERRIDE = "--config."


def _usage(name: str | None) -> str:
    if name is None:
        lines = [f"  {name:<8}{command.summary}" for name, command in COMMANDS.items()]
        return "\n".join(
            [
                "Usage: mimo-jax COMMAND [--flag=value…]",
                "",
                *lines,
                "",
                "mimo-jax COMMAND --help lists its flags.",
            ]
        )
    command = COMMANDS[name]
    words = ["Usage: mimo-jax", name, *(f"--{flag}=…" for flag in command.required), command.operands]
    lines = [f"  --{flag:<16}{FLAGS[flag][1]}" for flag in command.required + command.optional]
    return "\n".join([" ".join(words).rstrip(), "", command.summary, "", *lines])


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out `--config.KEY=VALUE`, `--config.KEY VALUE`, and `--[no]config.KEY` for a switch."""
    rest, overrides, queue = [], {}, list(arguments)
    while queue:
        argument = queue.pop(0)
        if argument.startswith("--noconfig."):
            overrides[argument.partition(".")[2]] = "false"
        elif argument.startswith(_OVERRIDE):
            key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
            if not equals:
                value = queue.pop(0) if queue and not queue[0].startswith("--") else "true"
            overrides[key] = value
        else:
            rest.append(argument)
    return rest, overrides


def _parse(name: str, command: Command, arguments: Sequence[str]) -> Invocation:
    known, values = command.required + command.optional, flags.FlagValues()
    for flag in known:
        define, help = FLAGS[flag]
        define(flag, None, help, flag_values=values)
    overrides: dict[str, str] = {}
    try:
        arguments = values.read_flags_from_files(list(arguments), force_gnu=True)
        if "config" in known:
            arguments, overrides = _split_overrides(arguments)
        operands = values([name, *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        raise UserError(f"{name} has no flag --{error.flagname}; {suggest(error.flagname, known)}") from error
    except flags.Error as error:
        raise UserError(str(error)) from error
    if operands and not command.operands:
        raise UserError(f"{name} does not take {operands[0]!r}; write flags as --name=value")
    given = {flag: values[flag].value for flag in known if values[flag].value is not None}
    if missing := [flag for flag in command.required if not given.get(flag)]:
        raise UserError(f"{name} needs --{missing[0]}: {FLAGS[missing[0]][1]}")
    return Invocation(given, overrides, operands)


def main(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    if not arguments or arguments[0] == "help":
        arguments = [*arguments[1:], "--help"]
    name = arguments[0] if arguments[0] in COMMANDS else None
    if _HELP.intersection(arguments):
        print(_usage(name))
        return 0
    try:
        if name is None:
            raise UserError(f"unknown command {arguments[0]!r}; {suggest(arguments[0], COMMANDS)}")
        COMMANDS[name].run(_parse(name, COMMANDS[name], arguments[1:]))
    except UserError as error:
        print(f"mimo-jax: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted." + (" The same command resumes." if name == "train" else ""), file=sys.stderr)
        return 130
    except BrokenPipeError:  # Such as `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can show what a model writes.
    flags.FLAGS.mark_as_parsed()  # Grain and Orbax read absl flags of their own.
    sys.exit(main(sys.argv[1:]))
