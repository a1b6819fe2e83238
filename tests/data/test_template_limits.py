"""A chat template is refused before it takes much time or memory, and real ones are not."""

import concurrent.futures
import importlib.util
import pathlib
import re
import tracemalloc

import pytest
from support.chats import chat_tokenizer, tool

from mimo_jax.data import template_limits
from mimo_jax.data.chat_template import render_chat
from mimo_jax.data.template_limits import TemplateOverrun
from mimo_jax.data.template_traits import Traits, traits_of
from mimo_jax.errors import UserError

CHAT = [{"role": "user", "content": "a"}]
LOOPS = "{% for i in range(100000) %}{% for j in range(100000) %}BODY{% endfor %}{% endfor %}"
BIG = "{% set big = 'a' * 1000000 %}"


def doubling(start, step):
    loop = f"{{% for i in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{{{{ ns.x }}}}"


GREEDY = [
    LOOPS.replace("BODY", ""),
    LOOPS.replace("BODY", "text" * 100),
    LOOPS.replace("%}BODY", "if false %}"),
    "{% set all %}" + LOOPS.replace("BODY", "text" * 100) + "{% endset %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f(n, x) %}{{ f(n - 1, varargs, varargs, varargs) if n else x }}{% endmacro %}{{ f(60, 1, 1) }}",
    "{% for x in [60] recursive %}{{ loop([x - 1, x - 1]) if x }}{% endfor %}",
    "{{ 'a' * 10**10 }}",
    "{{ 10**10 * [0] }}",
    "{{ [['a' * 9999] * 9999] * 9999 }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ ('f' * 1000000) | int(base=16) }}",
    "{{ 1 | round(-1000000000) }}",
    *(doubling("'a'", step) for step in ("ns.x + ns.x", "ns.x ~ ns.x", "[ns.x, ns.x] | join", "ns.x * 2")),
    *(
        doubling("[0]", step)
        for step in ("ns.x + ns.x", "[ns.x, ns.x]", "(ns.x, ns.x)", "{1: ns.x, 2: ns.x}")
    ),
    *(doubling("0", step) for step in ("dict(a=ns.x, b=ns.x)", "cycler(ns.x, ns.x).items")),
    doubling("'\"'", "ns.x | tojson"),
    doubling("3", "ns.x * ns.x"),
    "{{ '%1000000000d' % 1 }}",
    "{{ '%*d' | format(1000000000, 1) }}",
    "{{ '{:1000000000}'.format(1) }}",
    "{{ '{:{}}'.format(1, 1000000000) }}",
    "{{ 'a'.ljust(1000000000) }}",
    "{{ 'a' | center(1000000000) }}",
    "{{ 'a\nb' | indent(1000000000) }}",
    "{{ [1] | batch(1000000000, 0) | list }}",
    "{{ [1] | slice(1000000000) | list }}",
    "{{ [1] | tojson(indent=1000000000) }}",
    BIG + "{{ big.replace('a', big) }}",
    BIG + "{{ big | replace(new='b' * 9999, old='a') }}",
    BIG + "{{ big | join(big) }}",
    BIG + "{{ big.join(big) }}",
    BIG + "{{ big.translate({97: big}) }}",
    BIG + "{{ range(100000) | map(attribute='x', default=big) | join }}",
    BIG + "{% for i in range(100000) %}{{ big[1:] }}{% endfor %}",
    BIG + "{% for i in range(100000) %}{{ big }}{% endfor %}",
    "a" * 300_000,
]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(template_limits, "SECONDS", 0.05)


@pytest.mark.parametrize("template", GREEDY, ids=lambda template: template[-60:])
def test_a_greedy_template_is_refused_on_any_thread_and_in_little_memory(template, impatient):
    tracemalloc.start()
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            error = pool.submit(render_chat, template, CHAT).exception()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert isinstance(error, TemplateOverrun) and "mend its chat_template.jinja" in str(error)
    assert peak < 64 << 20


@pytest.mark.parametrize(
    "template", ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{{ lipsum(10**9) }}"]
)
def test_endless_recursion_and_filler_text_are_refused(template):
    with pytest.raises(UserError, match="chat template"):
        render_chat(template, CHAT)


def test_a_model_with_such_a_template_opens_after_one_try_of_it(impatient, monkeypatch):
    tries, tokenizer = [], chat_tokenizer(GREEDY[0])
    monkeypatch.setattr(
        tokenizer, "render", lambda *args, own=tokenizer.render, **_: tries.append(1) or own(*args)
    )
    assert traits_of(tokenizer) == Traits() and len(tries) == 1


def test_the_limits_grow_with_the_chat():
    template = "{% set ns = namespace(x='') %}{% for m in messages %}{% set ns.x = ns.x + m.content %}"
    chat = [{"role": "user", "content": "a" * 50_000}] * 200
    assert len(render_chat(template + "{% endfor %}{{ ns.x }}", chat)) == 10_000_000


@pytest.mark.oracle
def test_real_templates_write_what_they_do_in_transformers():
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("TRL, which ships these templates, is not installed")
    theirs = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    call = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
    turns = [{"role": "assistant", "content": "x " * 9999, "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "y\n" * 9999, "tool_call_id": "call12345"}]
    variables = {"bos_token": "<s>", "eos_token": "</s>", "strftime_now": None, "date_string": "today"}
    variables |= {"tools": [tool("f", a="string")], "add_generation_prompt": True}
    compared = 0
    for path in sorted(pathlib.Path(trl.origin).with_name("chat_templates").glob("*.jinja")):
        if not re.fullmatch(
            r"(qwen3|llama3|mistral|deepseekv3|gemma4|gptoss|glm4moe)(_\d|_5_think)?", path.stem
        ):
            continue
        for chat in (CHAT, CHAT + turns * 20):
            try:
                (expected,), _ = theirs([chat], chat_template=path.read_text(), **variables)
            except Exception:  # Not every template takes every chat.
                continue
            assert render_chat(path.read_text(), chat, **variables) == expected, path.name
            compared += 1
    assert compared > 12
