"""The child process of the `math` reward: a JSON line [reference, answer] in, true or false out.

With a null answer, it says whether the reference can be parsed. Past its time limit it exits with status 1.
"""

import faulthandler
import functools
import json
import os
import re
import sys


def _delimit(reference: str) -> str:
    r"""math-verify looks for delimited LaTeX, and would read a bare `2\sqrt{3}` as 2."""
    reference = reference.rpartition("####")[2].strip()
    delimited = re.search(r"(?<!\\)\$.*\$|\\boxed|(?<!\\)\\[(\[]", reference, re.DOTALL)
    prose = "\\" not in reference and re.search(r"[A-Za-z]{2} [A-Za-z]{2}", reference)
    return reference if delimited or prose else f"${reference}$"


def main(seconds: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # A library's print must not pass for a reply.
    try:
        import math_verify
    except Exception as error:
        print(repr(error), file=replies, flush=True)
        return
    parse = functools.partial(math_verify.parse, parsing_timeout=None)
    parse_reference = functools.lru_cache(maxsize=1024)(lambda text: parse(_delimit(text)))
    parse_reference("1")  # Loads the grammar, which should not count against the first answer.
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        reference, answer = json.loads(line)
        # This watchdog needs neither signals nor the interpreter lock, and outlives a killed parent.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            verdict = parse_reference(reference)
            if answer is not None:
                verdict = math_verify.verify(verdict, parse(answer), timeout_seconds=None)
        except BaseException:
            os._exit(2)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(bool(verdict)), file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
