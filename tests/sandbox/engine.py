"""A stand-in for the `docker` and `podman` commands, which needs no daemon.

It takes only the options below, which both engines document, and carries out what bubblewrap and nsenter
can: namespaces, mounts, variables, and an image that is a folder laid over the host's /usr. It enforces no
limit. Its first argument is the folder of its state.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

STATE = Path(sys.argv[1])


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    verbs = parser.add_subparsers(dest="verb", required=True)

    def verb(name, flags=(), values=(), positional=(), rest=False):
        each = verbs.add_parser(name, allow_abbrev=False)
        for flag in flags:
            each.add_argument(f"--{flag}", action="store_true")
        for value in values:
            each.add_argument(f"--{value}", action="append", default=[])
        for word in positional:
            each.add_argument(word)
        if rest:
            each.add_argument("command", nargs=argparse.REMAINDER)

    values = "name init log-driver network security-opt cap-drop cap-add memory memory-swap shm-size"
    values += " pids-limit ulimit env mount entrypoint"
    verb("run", ["rm", "interactive", "no-healthcheck"], values.split(), ["image"], rest=True)
    verb("exec", ["interactive"], ["env", "user"], ["container"], rest=True)
    verb("rm", ["force", "volumes"], positional=["container"])
    verb("image", positional=["action", "image"])
    verb("pull", positional=["image"])
    verb("info")
    return parser.parse_args(sys.argv[2:])


def run(options):
    home = STATE / "containers" / options.name[0]
    shutil.copytree(STATE / "images" / options.image, home / "root")
    (home / "cgroup").mkdir()
    (home / "options.json").write_text(json.dumps(vars(options)))
    words = ["bwrap", "--unshare-user", "--uid", "0", "--gid", "0", "--unshare-pid", "--as-pid-1"]
    words += ["--unshare-net"] * (options.network == ["none"])
    words += ["--bind", home / "root", "/", "--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
    words += ["--ro-bind", home / "cgroup", "/sys/fs/cgroup"]
    for folder in "/usr", "/bin", "/lib", "/lib64", "/etc/alternatives":
        words += ["--ro-bind-try", folder, folder]
    for mount in options.mount:
        fields = dict(field.partition("=")[::2] for field in mount.split(","))
        assert fields.keys() <= {"type", "source", "target", "readonly"} and fields["type"] == "bind"
        words += ["--ro-bind" if "readonly" in fields else "--bind", fields["source"], fields["target"]]
    with open(home / "info.json", "w") as info:
        words += ["--info-fd", str(info.fileno()), *options.entrypoint, *options.command]
        stdin = None if options.interactive else subprocess.DEVNULL
        status = subprocess.call(words, stdin=stdin, pass_fds=[info.fileno()], env={"PATH": os.defpath})
    if options.rm:
        shutil.rmtree(home, ignore_errors=True)
    return status


def first_process(container):
    try:
        return json.loads((STATE / "containers" / container / "info.json").read_text())["child-pid"]
    except (OSError, ValueError):
        sys.exit(f"Error: No such container: {container}")


def execute(options):
    """As with a real engine, the command outlives a client that is killed."""
    words = ["nsenter", "-t", str(first_process(options.container)), "--preserve-credentials"]
    words += ["-U", "-m", "-p", "-r", "-w"]
    made = json.loads((STATE / "containers" / options.container / "options.json").read_text())
    words += ["-n"] * (made["network"] == ["none"])
    words += ["env", "PATH=/usr/local/bin:/usr/bin:/bin", *made["env"], *options.env, *options.command]
    stdin = None if options.interactive else subprocess.DEVNULL
    status = subprocess.call(words, stdin=stdin, env={"PATH": os.defpath}, start_new_session=True)
    return status if status >= 0 else 128 - status


def remove(options):
    assert options.force
    try:
        os.kill(first_process(options.container), 9)
    finally:
        shutil.rmtree(STATE / "containers" / options.container, ignore_errors=True)


def pull(options):
    if not (STATE / "registry" / options.image).exists():
        sys.exit("Error: manifest unknown")
    shutil.copytree(STATE / "registry" / options.image, STATE / "images" / options.image)


def inspect(options):
    return int(options.action != "inspect" or not (STATE / "images" / options.image).exists())


def info(_):
    return "Cannot connect to the daemon" if (STATE / "down").exists() else 0


options = parse()
verbs = {"run": run, "exec": execute, "rm": remove, "pull": pull, "image": inspect, "info": info}
sys.exit(verbs[options.verb](options))
