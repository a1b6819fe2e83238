import base64
import concurrent.futures
import contextlib
import random

import numpy as np
import pytest
import resvg_py
from support.pictures import data_url, play, png_of, visual_task

from mimo_jax.envs.visual.environment import VisualEnvironment
from mimo_jax.envs.visual.pictures import decode
from mimo_jax.envs.visual.sources import markup_in
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.rules import RuleJudge

BAR = '<rect x="8" y="16" width="32" height="8" fill="red"/>'
SVG = f"<svg>{BAR}</svg>"
ROW = {"kind": "svg", "width": 64, "height": 48, "target": SVG}
PIXELS = np.full((48, 64, 3), 255, np.uint8)
PIXELS[16:24, 8:40] = 255, 0, 0
PNG = png_of(PIXELS)
SPACES = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
ROOT = f'<svg {SPACES} width="64" height="48">'
DESIGN = {"kind": "svg", "texts": ["Hi"]}


@pytest.mark.parametrize("name", list(VisualEnvironment.generators))
def test_generated_splits_are_fixed_distinct_and_valid(svg_env, name):
    generate = VisualEnvironment.generators[name]
    train, test = generate("train"), generate("test")
    assert len(test) == 256 and len(train) >= 4000 and test == generate("test")
    said = () if name == "tiny_pictures" else ("prompt",)
    for column in "id", *said, "reference" if name == "posters" else "target":
        assert len({row[column] for row in train + test}) == len(train) + 256
    assert not any(svg_env.audit(visual_task(svg_env, row)) for row in test)


@pytest.mark.parametrize("name", ["tiny_shapes", "svg_scenes"])
def test_references_earn_one_and_lazy_answers_none(svg_env, name):
    def rewards(row):
        mean = decode((verdict := play(svg_env, row)).work.images[0]).mean((0, 1)).round().astype(int)
        fill = f'<svg><rect width="100%" height="100%" fill="rgb{tuple(mean.tolist())}"/></svg>'
        noise = '<svg><filter id="n"><feTurbulence baseFrequency="0.9"/></filter>'
        noise += '<rect width="100%" height="100%" filter="url(#n)"/></svg>'
        lazy = ["", row["prompt"], "<svg/>", fill, noise]
        return [verdict.reward, *(play(svg_env, row, answer).reward for answer in lazy)]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rewards, svg_env.generators[name]("test")[:9])) == [[1, 0, 0, 0, 0, 0]] * 9


@pytest.mark.parametrize(
    "answer",
    [
        SVG,
        f"Here is an `<svg>`:\n```svg\n<svg><circle r='9'/></svg>\n```\n"
        f"Better:\r\n```xml\r\n{SVG}\r\n```\r\nA > B.",
        f'\ufeff<?xml version="1.0"?>\n<!DOCTYPE svg>\n'
        f'{ROOT}<path d="M8 16h32v8H8z" fill="#f00"/></svg> <b>Done</b>',
        f'<svg xml:width="10" {SPACES} xlink:height="3000">{BAR}</svg>',
        '<svg viewBox="0 0 8 6" width="900"><rect x="1" y="2" width="4" height="1" fill="red"/></svg>',
        '<svg width="32px" height="24px"><style>rect{fill:red}</style>'
        '<rect x="4" y="8" width="16" height="4"/></svg>',
    ],
)
def test_any_way_of_drawing_the_pixels_of_a_png_earns_one(svg_env, answer):
    assert play(svg_env, {"kind": "svg", "target_png": PNG}, answer).reward == 1


def test_html_is_found_in_a_reply():
    page = "<!doctype html><p>a > b</p>"
    assert markup_in(f"Use <p>:\n```html\n{page}\n```\nThen:\n```sh\nopen <file>\n```", "html") == page
    assert markup_in("```html\n<h1>Fair</h1><p>4 July\n```", "html") == "<h1>Fair</h1><p>4 July"
    assert markup_in("Sure: <div>x</div> Bye.", "html") == "<div>x</div>"


def test_the_target_earns_nothing_embedded_or_read_from_the_host(svg_env, tmp_path):
    (tmp_path / "t.png").write_bytes(PNG)
    (tmp_path / "t.svg").write_text(f"{ROOT}{BAR}</svg>")
    (tmp_path / "bar.xml").write_text(BAR)
    size = 'width="64" height="48"'
    for link in data_url(PNG), tmp_path / "t.png", tmp_path / "t.svg":
        for element in [
            f'<image href="{link}" {size}/>',
            f'<g><s:image xmlns:s="http://www.w3.org/2000/svg" xlink:href="{link}" {size}/></g>',
            f'<filter id="f" x="0" y="0" width="1" height="1"><feImage href="{link}"/></filter>'
            f'<rect {size} filter="url(#f)"/>',
        ]:
            answer = f"{ROOT}{element}</svg>"
            assert decode(resvg_py.svg_to_bytes(answer))[20, 20].tolist() == [255, 0, 0]  # Unguarded.
            assert (decode(play(svg_env, ROW, answer).work.images[0]) == 255).all()
    entity = f'<!DOCTYPE svg [<!ENTITY e SYSTEM "{tmp_path}/bar.xml">]><svg>&e;</svg>'
    assert play(svg_env, ROW, entity).scores == {"rendered": 0}


def test_text_is_drawn(svg_env):
    row = ROW | {"target": '<svg><text y="30" font-size="30">Hi</text></svg>'}
    try:
        assert play(svg_env, row).reward == 1
    except UserError:
        pytest.skip("the font DejaVu is not installed")
    assert play(svg_env, row, row["target"].replace("Hi", "No")).reward < 0.7


@pytest.mark.slow
def test_a_costly_svg_earns_nothing_and_the_next_is_drawn():
    blurs = '<feMorphology radius="900"/>' * 500
    slow = f'<svg><filter id="f">{blurs}</filter><rect width="999" height="999" filter="url(#f)"/></svg>'
    with contextlib.closing(VisualEnvironment(None, RuleJudge(), seconds=2)) as environment:
        (reason,) = play(environment, ROW | {"width": 999, "height": 999}, slow).reasons
        assert "too much time" in reason
        assert play(environment, ROW).reward == 1
        with pytest.raises(InfrastructureError, match="cannot draw the target"):
            play(environment, ROW | {"width": 999, "height": 999, "target": slow})
    with contextlib.closing(VisualEnvironment(None, RuleJudge(), seconds=120)) as environment:
        hungry = slow.replace(blurs, "".join(f'<feFlood result="{n}"/>' for n in range(500)))
        (reason,) = play(environment, ROW | {"width": 999, "height": 999}, hungry).reasons
        assert "too much memory" in reason
        workers = [play(environment, ROW), *environment._svg._idle][1:]
    assert len(workers) == 1 and workers[0].poll() is not None


def test_no_answer_raises(svg_env):
    rng = random.Random(0)
    pieces = [
        *'<>"/& \0',
        "\ud800",
        "1e99",
        "-",
        "nan",
        "<g>",
        "<svg>",
        "</svg>",
        "```\n",
        ' viewBox="0 0 0 0"',
    ]
    answers = ["<svg>" + "<g>" * 5000 + "</g>" * 5000 + "</svg>", "<svg " * 10**5, SVG + " " * 2**20]
    for _ in range(150):
        place = rng.randrange(len(SVG))
        answers.append(SVG[:place] + rng.choice(pieces) + SVG[place + rng.randrange(3) :])
    rewards = [play(svg_env, ROW, answer).reward for answer in answers]
    assert rewards[:3] == [0, 0, 0] and max(rewards) == 1 and any(0 < reward < 1 for reward in rewards)


def test_in_a_workspace_only_the_file_counts(sandboxes):
    with contextlib.closing(VisualEnvironment(sandboxes, RuleJudge(), workspace="true")) as environment:
        task = visual_task(environment, ROW)
        assert task.prompt[0]["content"] == "Draw it.\n\nSave your work as index.svg."
        with environment.start(task) as episode:
            assert episode.workspace.files() == {}
        assert play(environment, ROW).reward == 1
        assert play(environment, ROW, SVG).reasons == ("there is no file index.svg",)
        saved = {"out/a.svg": SVG.encode("utf-8-sig"), "notes": b"x"}
        verdict = play(environment, ROW | {"deliverable": "out/a.svg"}, **saved)
        assert verdict.reward == 1 and list(verdict.work.files) == ["a.svg"]


def test_rows_read_alike_from_csv_parquet_and_data_sets(svg_env):
    blanks = {"target": "", "texts": None, "colors": [], "deliverable": " ", "width": float("nan")}
    for png in base64.encodebytes(PNG).decode(), data_url(PNG), {"bytes": PNG, "path": None}:
        assert (
            play(svg_env, blanks | {"Kind": " SVG", "target_png": png, "height": "4.8E+01"}, SVG).reward == 1
        )
    brief = svg_env._brief(visual_task(svg_env, {"kind": "html", "texts": '["a", "b"]', "colors": "navy"}))
    assert (brief.texts, brief.colors) == (("a", "b"), ((0, 0, 128),))
    assert svg_env._brief(visual_task(svg_env, DESIGN | {"colors": "rgb(300,0,0)"})).colors == ((255, 0, 0),)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"kind": "svgs"}, "did you mean 'svg'"),
        ({"kind": "svg"}, "exactly one of"),
        (ROW | {"texts": ["Hi"]}, "exactly one of"),
        (ROW | {"width": 10**6}, "'width' is 1000000"),
        (ROW | {"height": 9.5}, "'height' is 9.5"),
        (ROW | {"target": "cat.svg"}, "source of an SVG"),
        (ROW | {"kind": "html", "target": "cat.html"}, "the page's source"),
        (ROW | {"target": "<svg/>"}, "the target is blank"),
        ({"kind": "svg", "target_png": "cat.png"}, "the PNG itself"),
        ({"kind": "svg", "target_png": {"bytes": None, "path": "cat.png"}}, "the PNG itself"),
        ({"kind": "svg", "target_png": b"\xff\xd8\xff"}, "not a whole PNG"),
        ({"kind": "svg", "target_png": PNG, "width": 9}, "is 64 by 48"),
        (ROW | {"deliverable": "../a.svg"}, "no path inside"),
        (ROW | {"deliverable": "a.png"}, r"ends in \.svg"),
        (DESIGN | {"colors": ["reddish"]}, "no colour"),
        (DESIGN | {"texts": [1]}, "list of texts"),
        (DESIGN | {"criteria": ["It has a cat."]}, "need a model"),
    ],
)
def test_a_bad_row_is_named(svg_env, row, message):
    with pytest.raises(UserError, match=f"^tasks.jsonl line 1.*{message}"):
        play(svg_env, row, "")


def test_the_audit_finds_unasked_text_and_a_prompt_that_gives_the_answer(svg_env):
    assert "'Hi'" in svg_env.audit(visual_task(svg_env, DESIGN))[0]
    assert "source of the answer" in svg_env.audit(visual_task(svg_env, ROW | {"prompt": f"Copy {SVG}"}))[0]
