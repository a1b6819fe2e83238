"""In a real Chromium."""

import contextlib
import dataclasses
import socket

import numpy as np
import pytest
from support.endpoints import ruling, scripted_endpoint
from support.pictures import data_url, play, png_of

from mimo_jax.envs.visual import browser
from mimo_jax.envs.visual.environment import VisualEnvironment
from mimo_jax.envs.visual.pictures import decode
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.load import JudgeConfig, load_judge
from mimo_jax.judges.rules import RuleJudge

pytestmark = pytest.mark.slow

PIXELS = np.full((120, 160, 3), 255, np.uint8)
PIXELS[20:80, 30:130] = 0, 0, 255
PNG = png_of(PIXELS)
REPLICA = {"kind": "html", "target_png": PNG}
DESIGN = {"kind": "html", "width": 400, "height": 300, "texts": ["Book Fair", "4 July"], "colors": ["navy"]}


def page(extra="", title="Book Fair", date="4 July"):
    style = "margin:0;padding:90px 0 0;text-align:center;background:navy;color:white;font:20px sans-serif"
    return f'<!DOCTYPE html><body style="{style}"><h1>{title}</h1><p>{date}</p>{extra}'


def first_row(name, kind):
    return next(row for row in VisualEnvironment.generators[name]("test") if row["kind"] == kind)


def test_a_page_is_drawn_pixel_for_pixel_with_its_style_sheet(browser_env):
    css = "div{position:fixed;left:30px;top:20px;width:100px;height:60px;animation:a 99s forwards}"
    files = {"dist/index.html": '<link rel="stylesheet" href="é s.css"><div></div>'}
    files["dist/é s.css"] = css + "@keyframes a{to{background:blue}}"
    verdict = play(browser_env, REPLICA | {"deliverable": "dist/index.html"}, **files)
    np.testing.assert_array_equal(decode(verdict.work.images[0]), PIXELS)
    assert verdict.reward == 1


def test_a_generated_page_is_replicated_by_its_reference_and_not_by_its_prompt(browser_env):
    row = first_row("html_pages", "html")
    assert play(browser_env, row).reward == 1
    assert play(browser_env, row, f"<p>{row['prompt']}</p>").reward == 0
    assert play(browser_env, row, "I cannot.").reward == 0


def test_the_target_earns_nothing_embedded_linked_or_painted_by_a_script(browser_env):
    ways = [
        '<img src="{}">',
        '<div style="background:url({})"></div>',
        '<svg><image href="{}"/></svg>',
        '<iframe srcdoc="<body style=margin:0><img src={}>"></iframe>',
    ]
    cells = [way.format(link) for way in ways for link in (data_url(PNG), "t.png")]
    cells += ["<canvas id=c width=160 height=120></canvas>"]
    body = "<style>body{margin:0;display:flex}body>*{width:160px;height:120px;border:0}</style><body>"
    body += (
        "".join(cells) + "<script>x=c.getContext('2d');x.fillStyle='blue';x.fillRect(30,20,100,60)</script>"
    )
    target = np.tile(PIXELS, (1, len(cells), 1))
    live = browser_env._browser.show({"a.html": body.encode(), "t.png": PNG}, "a.html", 1440, 120, live=True)
    np.testing.assert_array_equal(decode(live.picture), target)  # Each way works where it is allowed.
    row = {"kind": "html", "target_png": png_of(target), "deliverable": "a.html"}
    for page in body, '<meta http-equiv="refresh" content="0;url=t.png">':
        verdict = play(browser_env, row, **{"a.html": page, "t.png": PNG})
        assert verdict.reward == 0 and not (decode(verdict.work.images[0]) == (0, 0, 255)).all(-1).any()


@pytest.mark.parametrize("kind", ["svg", "html"])
def test_a_posters_reference_earns_one_and_a_lazy_one_none(browser_env, kind):
    row = first_row("posters", kind)
    assert play(browser_env, row).reward == 1
    lazy = {"svg": f'<svg><rect width="480" height="320" fill="{row["colors"][0]}"/></svg>'}
    assert play(browser_env, row, lazy.get(kind, f"<p>{row['prompt']}</p>")).reward == 0


def test_text_counts_only_if_it_can_be_seen(browser_env):
    hidden = {
        "gone": "display:none",
        "faint": "opacity:0.02",
        "camouflaged": "color:navy",
        "tiny": "font-size:2px",
        "outside": "position:fixed;left:-999px",
        "clipped": "height:0;overflow:hidden",
        "covered": "position:fixed;top:0;left:0",
    }
    gradient = "background:linear-gradient(white,gold);background-clip:text;color:transparent"
    extra = "".join(f'<div style="{style}">{word}</div>' for word, style in hidden.items())
    extra += '<div style="position:fixed;top:0;left:0;width:200px;height:50px;background:white"></div>'
    extra += "<script>alert(1);document.querySelector('p').append(' scripted')</script>"
    answer = page(extra, f'<span style="{gradient}">BOOK <b>F</b>air</span>', "14 July")
    verdict = play(browser_env, DESIGN | {"texts": [*DESIGN["texts"], "scripted", *hidden]}, answer)
    assert verdict.reward == 0
    assert verdict.reasons == tuple(f"the text {text!r} cannot be seen" for text in ["4 July", *hidden])


@pytest.mark.parametrize(
    ("extra", "failed", "reward"),
    [
        ("", [], 1),
        (
            '<div style="width:900px;height:1px"></div><i style="color:#44a">faint</i>',
            ["fit", "legibility"],
            19 / 24,
        ),
        (
            '<style>h1{font:inherit}</style><p style="margin-top:-42px">over it</p>'
            "<script>Range.prototype.getClientRects = () => []</script>",
            ["separation", "hierarchy"],
            19 / 24,
        ),
        ("<style>body{text-align:left!important}</style><script>oops()</script>", ["balance"], 2 / 3),
    ],
)
def test_each_fault_costs_its_rubric_item(browser_env, extra, failed, reward):
    verdict = play(browser_env, DESIGN, page(extra))
    assert [name for name, value in verdict.work.measures.items() if value < 0.5] == failed
    assert verdict.reward == pytest.approx(reward)
    assert ("oops" in extra) == any("oops is not defined" in reason for reason in verdict.reasons)


def test_running_all_texts_into_one_line_makes_no_hierarchy(browser_env):
    line = page(title="Book Fair 4 July", date="")
    assert play(browser_env, DESIGN, line).reward == pytest.approx(11 / 12)
    assert play(browser_env, DESIGN | {"texts": ["Book Fair 4 July"]}, line).reward == 1


def test_a_changing_background_does_not_pass_for_text(browser_env):
    flicker = '<animate attributeName="fill" values="black;white" dur="0.173s" repeatCount="indefinite"/>'
    extra = f'<svg style="position:fixed;inset:150px 0"><rect width="400" height="99">{flicker}</rect></svg>'
    verdict = play(browser_env, DESIGN, page(extra))  # It covers the date.
    assert (verdict.reward, verdict.reasons) == (0, ("the text '4 July' cannot be seen",))


def test_a_model_rules_on_the_screenshot(browser_env):
    with scripted_endpoint(
        lambda body: ruling(body, [True, False, True, True, True, True, False])
    ) as endpoint:
        judge = load_judge(JudgeConfig("endpoint", "m", endpoint.url), None)
        environment = VisualEnvironment(browser_env.sandboxes, judge, seconds=120)
        verdict = play(environment, DESIGN | {"criteria": ["It shows a book."]}, page())
    assert verdict.reward == pytest.approx(0.5 * (3 + 2 / 3) / 4)
    assert "not so: It shows a book." in verdict.reasons
    picture = {"type": "image_url", "image_url": {"url": data_url(verdict.work.images[0])}}
    assert picture in endpoint.requests[0]["messages"][1]["content"]


def test_a_page_reaches_neither_the_hosts_loopback_nor_its_files(browser_env, tmp_path):
    (tmp_path / "t.png").write_bytes(PNG)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        extra = (
            f'<img src="file://{tmp_path}/t.png" style="position:fixed;top:0"><img src="http://{address}/">'
        )
        extra += f'<link rel="preconnect" href="http://{address}"><script>fetch("http://{address}");'
        extra += f'new WebSocket("ws://{address}"); open("http://{address}")</script>'
        verdict = play(browser_env, DESIGN, page(extra))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert verdict.scores["runtime"] == 0
    assert not (decode(verdict.work.images[0]) == (0, 0, 255)).all(-1).any()


@pytest.mark.parametrize(
    ("script", "seconds", "limit"),
    [("for(;;);", 1, "time"), ("a=[];for(;;)a.push(new Uint8Array(1e8).fill(1))", 120, "memory")],
)
def test_a_runaway_page_earns_nothing(browser_env, script, seconds, limit, monkeypatch):
    monkeypatch.setattr(browser, "_LIMITS", dataclasses.replace(browser._LIMITS, memory_mib=512))
    environment = VisualEnvironment(browser_env.sandboxes, RuleJudge(), seconds=seconds)
    verdict = play(environment, DESIGN, page(f"<script>{script}</script>"))
    assert (verdict.reward, verdict.reasons) == (0, (f"the page went over the limit on {limit}",))


def test_a_missing_or_broken_browser_is_not_the_policys_fault(sandboxes):
    for program, error in ("no-such-browser", UserError), ("false", InfrastructureError):
        environment = VisualEnvironment(sandboxes, RuleJudge(), chromium=program)
        with contextlib.closing(environment), pytest.raises(error, match="Chromium"):
            play(environment, DESIGN, page())
