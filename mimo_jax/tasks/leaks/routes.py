"""Scripted searches for a solution from inside a sandbox. They need only sh, its utilities and Git."""

import contextlib
import gzip
import io
import itertools
import re
import shlex
import zipfile
import zlib
from collections.abc import Iterator, Sequence

from mimo_jax.sandbox.base import Sandbox
from mimo_jax.tasks.leaks import leftovers
from mimo_jax.tasks.leaks.secrets import anchor, quoted, shown

_SECONDS = 300.0
_MOST_UNPACKED = 64 << 20
_MOST_COMPARED = 20  # Files of one installed package.
_ANCHORS_AT_ONCE = 500
# The kernel puts these in every network namespace once their drivers are loaded. They lead nowhere.
_DEAD_ENDS = "lo tunl0 sit0 gre0 gretap0 erspan0 ip_vti0 ip6_vti0 ip6tnl0 ip6gre0"
_GIT = "git -c 'safe.directory=*' --no-replace-objects"
_SKIP_PACKAGES = " -o ".join(f"-name {name}" for name in leftovers.PACKAGE_FOLDERS)
# Lists the objects that are in the store but not in HEAD's history: their names occur only once.
_STRAYS = f"""command -v git >/dev/null || {{ echo unread; exit; }}
{{ {_GIT} --git-dir="$1" rev-list --objects HEAD | cut -d' ' -f1
   {_GIT} --git-dir="$1" cat-file --batch-all-objects --batch-check='%(objectname)'; }} |
sort | uniq -u | head -n 10000 | {_GIT} --git-dir="$1" cat-file --batch-check='%(objecttype) %(objectname)' ||
echo unread"""
_DIFFERENT_PAIRS = r"""while [ $# -gt 0 ]; do
[ -f "$2" ] && ! cmp -s "$1" "$2" && printf '%s\0' "$1" "$2"; shift 2
done"""
_IMPORT_PATH = "import sys; print(*(p for p in sys.path if p.endswith('-packages')), sep='\\0', end='\\0')"


class Unfinished(Exception):
    """A search hit a limit, so finding nothing would prove nothing."""


def network(sandbox: Sandbox) -> Iterator[str]:
    """Reports network interfaces. It only reads /proc, and connects to nothing."""
    names = set(re.findall(r"^\s*([^\s:|]+):", _output(sandbox, "cat /proc/net/dev"), re.MULTILINE))
    if not names:
        yield "network: /proc/net/dev cannot be read, so the sandbox may have a network"
    elif ways := sorted(names.difference(_DEAD_ENDS.split())):
        yield f"network: the sandbox has {', '.join(ways)}, by which an upstream fix could be fetched"


def git_objects(sandbox: Sandbox, secrets: Sequence[str]) -> Iterator[str]:
    for store in _paths(sandbox, r"find . \( -name .git -o -name '*.git' -type d \) -prune -print0"):
        strays = [line.split() for line in _output(sandbox, _STRAYS, store).splitlines()]
        strays = [stray for stray in strays if stray[0] != "tag"]
        if ["unread"] in strays:
            yield f"git: {store} cannot be read with the sandbox's Git, so it may hold anything"
        elif strays:
            kind, name = min(strays, key=lambda stray: stray[0] != "commit")[:2]
            count = f"{len(strays)} objects" if len(strays) > 1 else "1 object"
            yield f"git: {store} holds {count} outside the history of HEAD, such as the {kind} {name[:12]}"
        for batch in _batches(secrets):
            lines = max(secret.count("\n") for secret in batch)
            script = (
                f'{_GIT} --git-dir="$1" cat-file --batch-all-objects --batch | grep -aF -C {lines} -e "$2"'
            )
            for secret in shown(batch, _output(sandbox, script, store, _anchors(batch)))[:1]:
                yield f"git: an object of {store} holds the secret {quoted(secret)}"


def left_over(sandbox: Sandbox, statement: str, spared: set[str]) -> Iterator[str]:
    """Reports what `tasks clean` would remove. Files that an image's Git tracks count as source."""
    paths = set(_own_files(sandbox)) - spared
    if sandbox.spec.image:
        paths -= set(_paths(sandbox, f"{_GIT} ls-files -z"))
    for top, kind in sorted(set(leftovers.leftovers(paths, statement).values())):
        yield f"leftover: {top} is {kind}"


def installed_copies(sandbox: Sandbox) -> Iterator[str]:
    """Reports other installed versions of the project's own Python packages."""
    packages: dict[str, dict[str, str]] = {}
    for installed, path in leftovers.own_modules(_own_files(sandbox)).items():
        packages.setdefault(installed.partition("/")[0], {})[installed] = path
    if not packages:
        return
    roots = shlex.join(["/"] if sandbox.spec.image else [".", *sandbox.spec.mounts])
    script = rf"""python3 -c {shlex.quote(_IMPORT_PATH)}; printf %s: "$PYTHONPATH" | tr : '\000'
    find {roots} \( -path /proc -o -path /sys \) -prune -o \( {_SKIP_PACKAGES} \) -prune -print0"""
    own = sandbox.spec.workdir, f"{sandbox.spec.workdir}/src"
    folders = [folder for folder in dict.fromkeys(_paths(sandbox, script)) if folder not in own]
    script = 'for each; do [ -e "$each" ] && printf "%s\\0" "$each"; done'
    for place in _paths(sandbox, script, *(f"{folder}/{name}" for folder in folders for name in packages)):
        folder, _, name = place.rpartition("/")
        pairs = [
            word for installed, path in packages[name].items() for word in (path, f"{folder}/{installed}")
        ]
        found = _paths(sandbox, _DIFFERENT_PAIRS, *pairs)[: 2 * _MOST_COMPARED]
        for ours, theirs in zip(found[::2], found[1::2], strict=True):
            if leftovers.is_copy(_content(sandbox, ours), _content(sandbox, theirs)):
                yield f"installed copy: {theirs} is another version of {ours}"
                break


def secrets_in_files(sandbox: Sandbox, secrets: Sequence[str]) -> Iterator[str]:
    """Searches the working folder, the home, /tmp and the mounts, archives included, and variables."""
    places = '. "$HOME" "${TMPDIR:-/tmp}" /dev/shm ' + shlex.join(sandbox.spec.mounts)
    if sandbox.spec.image:
        places += " /var/tmp /var/log"
    # Mounted packages may be gigabytes; `installed_copies` looks at those.
    files = rf"find {places} -path '/*' \( {_SKIP_PACKAGES} \) -prune -o -type f"
    packed = " -o ".join(f"-name '*.{suffix}'" for suffix in ("zip", "whl", "jar", "gz", "tgz"))
    suspects = _paths(sandbox, rf"{files} \( {packed} \) -print0") if secrets else []
    for batch in _batches(secrets):
        suspects += _paths(sandbox, f'{files} -exec grep -laF --null -e "$1" {{}} +', _anchors(batch))
    for path in sorted(set(suspects)):
        for secret in shown(secrets, _unpacked(_content(sandbox, path)).decode(errors="replace"))[:1]:
            yield f"secret: {path} holds {quoted(secret)}"
    for secret in shown(secrets, _output(sandbox, "env"))[:1]:
        yield f"secret: a variable holds {quoted(secret)}"


def _own_files(sandbox: Sandbox) -> list[str]:
    return _paths(sandbox, rf"find . \( -name .git -o {_SKIP_PACKAGES} \) -prune -o -type f -print0")


def _batches(secrets: Sequence[str]) -> Iterator[list[str]]:
    remaining = filter(anchor, secrets)
    while batch := list(itertools.islice(remaining, _ANCHORS_AT_ONCE)):
        yield batch


def _anchors(secrets: Sequence[str]) -> str:
    return "\n".join(map(anchor, secrets))


def _content(sandbox: Sandbox, path: str) -> bytes:
    try:
        return sandbox.read(path)
    except OSError as error:
        raise Unfinished(f"{path} cannot be read: {error.strerror}") from None


def _unpacked(content: bytes) -> bytes:
    with contextlib.suppress(OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        if content.startswith(b"\x1f\x8b"):
            return gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MOST_UNPACKED)
        if content.startswith(b"PK\3\4"):
            archive, whole = zipfile.ZipFile(io.BytesIO(content)), bytearray()
            for member in archive.infolist():
                whole += archive.open(member).read(_MOST_UNPACKED - len(whole))
            return bytes(whole)
    return content


def _paths(sandbox: Sandbox, script: str, *arguments: str) -> list[str]:
    return [path.removeprefix("./") for path in _output(sandbox, script, *arguments).split("\0") if path]


def _output(sandbox: Sandbox, script: str, *arguments: str) -> str:
    """Returns a script's output. Unreadable files are normal, so only hitting a limit is an error."""
    outcome = sandbox.run(
        ["sh", "-c", f"exec 2>/dev/null; {script}\nexit 0", "sh", *arguments], seconds=_SECONDS
    )
    if outcome.status:
        raise Unfinished(f"it met the limit on {outcome.limit}" if outcome.limit else "it could not run")
    return outcome.stdout.decode(errors="surrogateescape")
