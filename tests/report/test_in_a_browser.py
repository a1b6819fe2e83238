import io
import re
import shutil

import pytest
from support.answers import answers, evaluated
from support.sandboxes import sandboxes  # noqa: F401

import mimo_jax
from mimo_jax.envs.visual import browser
from mimo_jax.report.page import Frame

pytestmark = pytest.mark.slow
MARKUP = (
    "</pre></iframe>\"'><script>document.write('RAN')</script><img src=x onerror=\"throw 1\">"
    "<style>*{display:none}</style>&lt;{{ 7 * 7 }}"
)


@pytest.fixture(scope="module")
def show(sandboxes):  # noqa: F811
    if not any(map(shutil.which, browser.PROGRAMS)):
        pytest.skip("Chromium is not installed")
    chromium = browser.Browser(sandboxes, None, None, seconds=120, concurrency=1)
    return lambda page, width: chromium.show({"page.html": page.encode()}, "page.html", width, 900, live=True)


@pytest.mark.parametrize("width", [1280, 360])
def test_text_stays_text_and_answers_stand_side_by_side_where_they_fit(show, tmp_path, width):
    fields = ("set", "origin", "prompt", "answer", "completion", "failure", "reasons", "rewarded_by")
    runs = []
    for side, outcomes in (("a", "0"), ("b", "1")):
        own = {name: f"{side} {name} {MARKUP}" for name in fields} | {"completion": f"{side} said {MARKUP}"}
        rows = answers(outcomes, **own | {"set": "<i>set"}) + answers("- 1", completion="w" * 900)
        runs.append(evaluated(tmp_path / f"<u>{side}", {("rl", 1): rows}))
    page = mimo_jax.write_report(runs).read_text().replace("<details>", "<details open>")
    # Without the page's own policy, so that the escaping alone is on trial.
    seen = show(re.sub("<meta http-equiv.*", "", page), width)
    boxes = {run.text.strip(): run.boxes[0] for run in seen.runs}

    assert not seen.errors and not seen.overflows and "RAN" not in boxes
    for text in ("a origin", "a prompt", "b prompt", "a answer", "b reasons", "Failed: a failure"):
        assert f"{text} {MARKUP}" in boxes
    assert {"<i>set", "A: <u>a@rl:1", "B: <u>b@rl:1"} <= boxes.keys()
    assert any(f"The rewards differ: a rewarded_by {MARKUP}" in text for text in boxes)
    a, b = boxes[f"a said {MARKUP}"], boxes[f"b said {MARKUP}"]
    assert a[2] < b[0] and a[1] == b[1] if width > 640 else a[0] == b[0] and a[3] < b[1]


def test_a_notebooks_frame_shows_its_page_and_runs_none_of_it(show):
    image = pytest.importorskip("PIL.Image")
    page = f"<body style='background: lime'><script>document.body.style.background = 'red'</script>{MARKUP}"
    result = mimo_jax.compare(answers("0"), answers("1", completion=MARKUP), names=(MARKUP, "b"))
    seen = show(Frame(page.replace("display", ""), MARKUP)._repr_html_() + result._repr_html_(), 800)
    assert [run.text for run in seen.runs] == [MARKUP, str(result)]
    assert image.open(io.BytesIO(seen.picture)).convert("RGB").getpixel((400, 400)) == (0, 255, 0)
