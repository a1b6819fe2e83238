"""A scripted model writes code tasks. Its drafts run in the real sandbox."""

import json

import pytest
from support.endpoints import scripted_endpoint
from tasks.toy import is_for_judge, ruling

from mimo_jax.agents.client import EndpointConfig
from mimo_jax.errors import UserError
from mimo_jax.tasks.authoring import prompts
from mimo_jax.tasks.build import build_from_requests, extend_tasks
from mimo_jax.tasks.check import check_tasks
from mimo_jax.tasks.workbench import Workbench

pytestmark = pytest.mark.usefixtures("sandboxes")

BODY = "return sum(int(digit) for digit in str(n))"
DRAFT = {
    "statement": "Write digit_sum(n), the sum of the digits of a natural number.",
    "entry_point": "digit_sum",
    "tests": ["assert digit_sum(12) == 3", "assert digit_sum(0) == 0", "assert digit_sum(999) == 27"],
    "reference": f"def digit_sum(n):\n    {BODY}\n",
}
HARDER = {
    "statement": "It must also take a negative number, and ignore its sign.",
    "entry_point": ["digit_sum"],
    "tests": [f"assert digit_sum(-{n}) == {n}" for n in (1, 2, 3)],
    "reference": DRAFT["reference"].replace("str(n)", "str(abs(n))"),
}
REQUEST = [{"request": "add up digits"}]


def build(function, source, *drafts, review=lambda *_: True, **options):
    """The one result, and what the writer was sent."""
    replies = iter(drafts)

    def model(body):
        if is_for_judge(body):
            return ruling(body, review)
        return draft if isinstance(draft := next(replies), str) else f"Here it is.\n{json.dumps(draft)}"

    with scripted_endpoint(model) as served, Workbench(endpoint=EndpointConfig(served.url, "m")) as bench:
        [result] = function(bench, source, **{"rounds": len(drafts), "reruns": 1} | options)
    return result, [body["messages"] for body in served.requests if not is_for_judge(body)]


def is_sound(row):
    with Workbench() as bench:
        return [result["reasons"] for result in check_tasks(bench, [row], reruns=1)] == [[]]


def test_a_draft_is_sent_back_with_its_fault_and_mended():
    wrong = DRAFT | {"reference": "def digit_sum(n):\n    return n"}
    result, asked = build(build_from_requests, REQUEST, "Sure!", wrong, DRAFT)
    assert "valid JSON" in asked[1][-1]["content"] and "digit_sum(12) == 3" in asked[2][-1]["content"]
    row = result["row"]
    assert (row["prompt"], row["written_by"], row["format_version"]) == (DRAFT["statement"], "m", 1)
    assert row["id"].startswith("request-") and is_sound(row)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tests": None}, '"tests" must be a list'),
        ({"reference": "\ud800"}, '"reference" must be text'),
        ({"tests": DRAFT["tests"][:1] * 3}, "it has 1 new tests"),
        ({"tests": [*DRAFT["tests"], "assert ("]}, "test 4 is not Python"),
        ({"statement": "Add up digits."}, "does not name digit_sum"),
        ({"statement": f"Write digit_sum: {BODY}"}, "gives away a line"),
        ({"statement": "\n".join(DRAFT["tests"])}, "shows every test"),
        ({"tests": [f"assert digit_sum({n}) == 3" for n in (3, 12, 21)]}, "always returning 3 passes"),
    ],
)
def test_faulty_drafts_are_rejected_with_the_reason(change, reason):
    result, asked = build(build_from_requests, REQUEST, DRAFT | change)
    assert reason in result["reason"] and "row" not in result and len(asked) == 1


def test_the_reviewer_can_refuse_tests_that_run_well():
    result, _ = build(
        build_from_requests, REQUEST, DRAFT, review=lambda claim, _: "every requirement" not in claim
    )
    assert result["reason"].endswith("leave a requirement of the statement unchecked")


def test_a_specification_stays_word_for_word(tmp_path):
    (tmp_path / "spec.md").write_bytes(b"\xef\xbb\xbf# digit_sum\r\nIt adds up digits.\r\n")
    result, _ = build(
        build_from_requests, tmp_path / "spec.md", DRAFT | {"statement": ""}, specifications=True
    )
    assert result["row"]["prompt"] == "# digit_sum\nIt adds up digits."


def test_an_extension_keeps_the_old_tests_and_defeats_the_old_solution():
    mbpp = {"task_id": 7, "text": "Add digits.", "code": DRAFT["reference"], "test_list": DRAFT["tests"]}
    same = HARDER | {"tests": [f"assert digit_sum({n}) == {n}" for n in (1, 2, 3)]}
    breaking = HARDER | {"reference": "def digit_sum(n):\n    return -n"}
    result, asked = build(extend_tasks, [mbpp], same, breaking, HARDER)
    assert "the old solution passes" in asked[1][-1]["content"] and "test 1" in asked[2][-1]["content"]
    row = result["row"]
    assert (row["id"], row["tests"]) == ("7-extended", DRAFT["tests"] + HARDER["tests"])
    assert row["prompt"].startswith("Add digits.") and row["prompt"].endswith(HARDER["statement"])


@pytest.mark.slow
def test_a_request_about_a_project_and_its_extension(tmp_path):
    def tests(*claims):
        methods = "".join(f"    def test_{n}(self):\n        assert sums.{x}\n" for n, x in enumerate(claims))
        return f"import sums, unittest\nclass T(unittest.TestCase):\n{methods}"

    double = "def double(n):\n    return 2 * n\n"
    for name, text in {"sums.py": double, "test_old.py": tests("double(2) == 4"), ".env": "KEY=mine"}.items():
        (tmp_path / name).write_text(text)
    draft = {
        "statement": DRAFT["statement"],
        "tests": {"test_new.py": tests("digit_sum(12) == 3")},
        "reference": {"sums.py": double + DRAFT["reference"]},
    }
    breaking = draft | {"reference": {"sums.py": DRAFT["reference"]}}
    mistaken = draft | {"tests": {"test_new.py": tests("digit_sum(12) == 3", "digit_sum(5) == 6")}}
    drafts = breaking, mistaken, draft
    result, asked = build(build_from_requests, REQUEST, *drafts, project=tmp_path, runner="unittest")
    assert "return 2 * n" in asked[0][1]["content"] and "KEY=mine" not in json.dumps(asked)
    assert "test_old.py::T::test_0" in asked[1][-1]["content"]
    assert "test_new.py::T::test_1" in asked[2][-1]["content"]
    row = result["row"]
    assert row["fail_to_pass"] == ["test_new.py::T::test_0"] and row["pass_to_pass"] == [
        "test_old.py::T::test_0"
    ]

    harder = HARDER | {"tests": {"test_sign.py": tests("digit_sum(-12) == 3")}}
    harder |= {"reference": {"sums.py": double + HARDER["reference"]}}
    result, asked = build(
        extend_tasks, [row], harder | {"tests": {"test_a.py": tests("digit_sum(1) == 1")}}, harder
    )
    assert "the old solution passes" in asked[1][-1]["content"]
    assert sorted(result["row"]["fail_to_pass"]) == ["test_new.py::T::test_0", "test_sign.py::T::test_0"]
    assert result["row"]["files"] == row["files"] and is_sound(result["row"])


def test_what_cannot_be_built_on_costs_no_call():
    unsolved = {"task_id": 7, "text": "Add digits.", "test_list": DRAFT["tests"]}
    for function, row, reason in [
        (extend_tasks, unsolved, "no reference"),
        (extend_tasks, {"env": "visual"}, "can be extended"),
        (build_from_requests, {"wish": "x"}, "give it as `request`"),
    ]:
        result, asked = build(function, [row], DRAFT)
        assert reason in result["reason"] and not asked
    with Workbench() as bench, pytest.raises(UserError, match="needs a model"):
        build_from_requests(bench, REQUEST)


def test_a_large_project_shows_the_files_that_the_request_is_about():
    files = {f"part{n}.py": b"x" * 25_000 for n in range(4)} | {"logo.png": b"\0"}
    files["part2.py"] += b" invoice"
    shown = prompts.project(files, "round each invoice, in part3.py")
    assert list(shown["files"]) == ["part3.py", "part2.py"] and len(shown["other_files"]) == 3
