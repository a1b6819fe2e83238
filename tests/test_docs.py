"""What the docs point at exists, and their commands are understood."""

import pathlib
import re
import shlex

import pytest

import mimo_jax
from mimo_jax.cli import main

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


@pytest.mark.parametrize(("page", "least"), [("from_the_report.md", 60), ("architecture.md", 20)])
def test_the_maps_name_real_code_and_tests(page, least):
    named = re.findall(r"`(?!mimo_jax/)(\w+/[\w/]+\.py|test_\w+\.py):?(\w*)`", prose(ROOT / "docs" / page))
    assert len(named) > least
    for file, name in named:
        source = (ROOT / ("tests" if "test_" in file else "mimo_jax") / file).read_text("utf-8")
        assert re.search(rf"^(def|class) {name}\b", source, re.MULTILINE) or not name, f"{file}:{name}"


def commands(page):
    """Each one's words after `mimo-jax`. Synopses are left out."""
    shell = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    lines = re.findall(r"mimo-jax ([^>&\n]*)", shell.replace("\\\n", " ").replace("$id", "0"))
    return [shlex.split(line, comments=True) for line in lines if not re.search(r"\[--|=C\b", line)]


def test_the_commands_have_real_flags_and_keys():
    found = [words for page in PAGES for words in commands(page)]
    assert len(found) > 50
    for words in found:
        name = main._name(words)
        call = main._parse(name, main._COMMANDS[name], words[len(name.split()) :])
        assert isinstance(call.flags.get("limit", 0), int), words
        if name in ("train", "eval", "plan") and "config" in call.flags:
            mimo_jax.load_config(call.flags["config"], call.overrides)
