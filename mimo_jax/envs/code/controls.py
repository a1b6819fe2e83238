"""Makes copies of tests that fail at their very end. Code that passes those has cut the tests short."""

import ast
import posixpath
import re
from collections.abc import Iterator, Mapping

from mimo_jax.data.python_text import parse_python

_SCRIPT = (r"(?:it|test)\(.*\{", "throw new Error();")
_NATIVE = (r"TEST(?:_[FP])?\(.*\{", "FAIL();")
# By file extension: the line that opens a test, and a statement that fails it.
_LANGUAGES = {
    **dict.fromkeys((".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx"), _SCRIPT),
    **dict.fromkeys((".cc", ".cpp"), _NATIVE),
    ".go": (r"func Test\w*\(t \*testing\.T\) \{", "t.Fail()"),
    ".rs": (r"#\[(?:tokio::)?test\]\s+(?:async )?fn \w+\(\) \{", "panic!();"),
    ".java": (r"@Test\s+(?:public )?void .*\{", "throw new AssertionError();"),
    ".php": (r"public function test\w*\(.*\s*\{", r"throw new \Exception();"),
    ".rb": (r"(?:(?:it|test) .* do|def test_\w+)", "raise"),
}
# Such a test may not reach its end, or may be allowed to fail.
_UNSURE = re.compile(r"\breturn\b|skip|xfail|expectedFailure|should_panic|\[ignore|@Disabled|@Ignore", re.I)


def failing_copies(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """Returns copies of the files in `after`, with each new or changed test made to fail."""
    copies = {}
    for path, text in after.items():
        ending, old = posixpath.splitext(path)[1], before.get(path, "")
        if ending == ".py":
            copies[path] = _failing_python(text, old)
        elif ending in _LANGUAGES:
            copies[path] = "".join(_failing_blocks(text, old, *_LANGUAGES[ending]))
    return {path: text for path, text in copies.items() if text != after[path]}


def _failing_python(text: str, old: str) -> str:
    """Appends a failure to each changed test. A script that ends in an assertion counts as one."""
    try:
        tree = parse_python(text)
    except SyntaxError:
        return text
    lines = text.split("\n")
    bodies = [tree.body] if tree.body and isinstance(tree.body[-1], ast.Assert) and text != old else []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
            first = min(each.lineno for each in (node, *node.decorator_list))
            whole = "\n".join(lines[first - 1 : node.end_lineno])
            if whole not in old and not _UNSURE.search(whole):
                bodies.append(node.body)
    for body in bodies:
        body += ast.parse("raise AssertionError").body
    return ast.unparse(tree) if bodies else text


def _failing_blocks(text: str, old: str, opening: str, failure: str) -> Iterator[str]:
    """Appends a failure to each changed test, which ends at the next line with its own indentation."""
    body, closing = r"(?:(?P=indent)[ \t].*\n|\r?\n)*+", r"(?=(?P=indent)(?:\}|end\b))"
    block = rf"^(?P<indent>[ \t]*+){opening}[ \t\r]*\n{body}{closing}"
    done = 0
    for test in re.finditer(block, text, re.MULTILINE):
        attributes = text[max(done, test.start() - 200) : test.start()].rpartition("\n\n")[2]
        yield text[done : test.end()]
        whole = text[test.start() : test.end() + len(test["indent"]) + 1]
        if whole not in old and not _UNSURE.search(attributes + whole):
            yield f"{failure}\n"
        done = test.end()
    yield text[done:]
