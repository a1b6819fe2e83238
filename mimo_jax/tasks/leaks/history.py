"""Copies one commit's history, and nothing else, into a new Git repository.

Only objects reachable from that commit are copied, so a leak need not be found in order to be left out.
"""

import os
import shutil
from pathlib import Path

from mimo_jax.errors import about
from mimo_jax.tasks.projects import git

# These override the user's own Git settings.
_PLAIN = ("-c", "core.hooksPath=/dev/null", "-c", "core.logAllRefUpdates=false", "-c", "core.autocrlf=false")


def is_repository(folder: Path) -> bool:
    return (folder / ".git").exists() or ((folder / "HEAD").is_file() and (folder / "objects").is_dir())


def commit_of(source: Path, revision: str) -> str:
    with about(f"cannot find the base commit {revision!r}"):
        return _text(source, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")


def copy_history(source: Path, out: Path, commit: str) -> tuple[int, list[str]]:
    """Makes `out` a checkout of `commit`. Returns the number of commits, and the references left out.

    Earlier tags stay, for builds that take their version from them, but not their messages.
    """
    shared = source / _text(source, "rev-parse", "--git-common-dir")
    hashes = _text(source, "rev-parse", "--show-object-format")
    git(out, "init", "--quiet", "--template=", "--initial-branch=main", f"--object-format={hashes}")
    own = out / ".git"
    (alternates := own / "objects/info/alternates").write_bytes(os.fsencode(shared.resolve() / "objects"))
    if (shared / "shallow").exists():
        shutil.copyfile(shared / "shallow", own / "shallow")
    history = set(_text(out, "rev-list", commit).split())
    kept, dropped = {"refs/heads/main": commit}, []
    listing = _text(source, "for-each-ref", "--format=%(refname) %(objectname) %(*objectname)")
    for name, *_, target in (line.strip(" ").split(" ") for line in listing.split("\n") if line):
        if name.startswith("refs/tags/") and target in history:
            kept[name] = target
        elif kept.get(name) != target:
            dropped.append(name)
    updates = "".join(f"create {name} {target}\n" for name, target in kept.items())
    git(out, *_PLAIN, "update-ref", "--stdin", stdin=os.fsencode(updates))
    git(out, *_PLAIN, "repack", "-a", "-d", "-n", "--quiet")
    alternates.unlink()
    if (own / "shallow").exists():
        edges = history.intersection((own / "shallow").read_text().split())
        (own / "shallow").write_text("".join(f"{edge}\n" for edge in sorted(edges)))
        if not edges:
            (own / "shallow").unlink()
    (own / "info").mkdir(exist_ok=True)
    (own / "info/attributes").write_text("* -filter\n")  # A filter is a program, and may fetch.
    git(out, *_PLAIN, "read-tree", "--reset", "-u", "HEAD")
    (own / "info/attributes").unlink()
    return len(history), dropped


def submodules(checkout: Path) -> dict[str, str]:
    """Returns each submodule's commit, by path."""
    entries = (entry.partition("\t") for entry in _text(checkout, "ls-tree", "-r", "-z", "HEAD").split("\0"))
    return {path: facts.split()[2] for facts, _, path in entries if facts.startswith("160000")}


def _text(folder: Path, *arguments: str) -> str:
    return os.fsdecode(git(folder, *arguments)).removesuffix("\n")
