import html.parser

import numpy as np
import pytest
from support import workdirs

from mimo_jax.errors import UserError
from mimo_jax.report import plots
from mimo_jax.report.html import MAX_CHARTS, write_report
from mimo_jax.report.rollouts import write_rollouts


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.pieces = [], [], []
        self.source = path.read_bytes().decode()
        self.feed(self.source)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.pieces.append(data)


def evaluation(stage, step, rate):
    bounds = {"eval/pass_rate_low": rate - 0.05, "eval/pass_rate_high": rate + 0.05}
    return {"stage": stage, "step": step, "eval/pass_rate": rate, **bounds}


def group(text, rewards=(1.0, 0.0), **fields):
    rng = np.random.default_rng(0)
    members = [workdirs.random_sequence(rng, 2, text, reward, (reward or 0) - 0.25) for reward in rewards]
    return workdirs.sample_of(members, **fields)


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


def test_the_page_leads_with_the_gain_of_the_last_stage(tmp_path):
    rows = [evaluation("sft", 0, 0.05), {"stage": "sft", "step": 7, "seconds": 30}, evaluation("rl", 0, 0.25)]
    for step in range(1, 6):
        rows.append(
            {"stage": "rl", "step": step, "loss": 0.0, "grad_norm": None, "reward": step, "seconds": 6}
        )
        rows.append(evaluation("rl", step, 0.25 + step / 10))
        write_rollouts(tmp_path, step, [group(f"at-{step}"), group("no", (None,), rejection="no signal")])
    rows.append({"stage": "rl", "step": 6, "grad_norm": 2.0, "skipped": True})
    path = write_report([workdirs.make_workdir(tmp_path, rows, {"optimizer": {"name": "muown"}})])
    text = Page(path).text

    assert str(path) == str(tmp_path / "report.html")
    assert "25.0% 20.0% to 30.0%, rl step 0 → 75.0% 70.0% to 80.0%, rl step 5 +50.0 points" in text
    assert "sft 7 · rl 6 Time in steps 60 s Devices 8 x cpu" in text
    assert "skipped the update in 1 of" in text
    assert in_order(
        text, "points", "reward 5", "eval/pass_rate 0.75", "grad_norm 2", "loss 0", "near 0 is normal"
    )
    assert [f"at-{step}" in text for step in range(1, 6)] == [True, False, True, False, True]
    assert "Step 5 : 1 of 2 groups accepted" in text and "Rejected: no signal" in text
    assert "1 +0.75 2 at-5" in text and "0 -0.25 2 at-5" in text
    assert 'optimizer.name "muown"' in text


def test_text_stays_text_and_nothing_is_fetched(tmp_path):
    def pages(text, name):
        rows = [{"stage": text, "step": n, text: n, f"{text} flat": 1, "eval/pass_rate": 0.5} for n in (1, 2)]
        paths = [tmp_path / f"{name}{n}" for n in range(2)]
        for n, path in enumerate(paths):
            workdirs.make_workdir(path, rows, {text: f"{text}{n}"}, devices=text)
            write_rollouts(path, 1, [group(text, prompt=text, answer=text, rejection=text)])
        return Page(write_report(paths[:1])), Page(write_report(paths))

    markup = "</pre></svg><script>x</script><img src='x'>\" &amp; $\\frac{$ {{ 7 }}"
    for page, harmless in zip(pages(markup + "\ud800\x00", "&lt;$a^$"), pages("z", "z"), strict=True):
        assert page.tags == harmless.tags
        assert page.text.count(markup + "\ufffd\ufffd") >= 8 and "&lt;$a^$0" in page.text
        assert "default-src 'none'" in page.source and "://" not in page.source
        assert all(value[0] == "#" for name, value in page.attributes if name.endswith(("href", "src")))


def test_runs_are_overlaid_with_the_settings_that_differ(tmp_path):
    configs = {
        "a": {"seed": 0, "model": {"dtype": "f32"}},
        "b": {"seed": 0, "model": {"dtype": "bf16"}, "x": 1},
    }
    rows = [{"stage": "rl", "step": 1, "reward": 0.5}]
    paths = [workdirs.make_workdir(tmp_path / name / "run", rows, config) for name, config in configs.items()]
    page = Page(write_report(paths, tmp_path / "out" / "both.html"))
    assert 'Settings that differ a/run b/run model.dtype "f32" "bf16" x not set 1 Stage rl' in page.text
    svg = page.source[page.source.index("<svg") : page.source.index("</svg>")]
    assert page.tags.count("svg") == 1 and plots.COLORS[0] in svg and plots.COLORS[1] in svg


def test_the_size_is_bounded(tmp_path):
    rng = np.random.default_rng(0)
    workdirs.make_workdir(tmp_path, [{"stage": "rl", "step": 0} | {f"m{n}": n for n in range(500)}])
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.writelines(f'{{"stage": "rl", "step": {n}, "reward": {rng.random()}}}\n' for n in range(20_000))
    text = "start" + "x" * 20_000 + "end"
    write_rollouts(tmp_path, 1, [group(text, rewards=range(100, 120), prompt=text)] * 5)
    page = Page(write_report([tmp_path]))
    assert len(page.source) < 70_000
    assert f"{501 - MAX_CHARTS} more metrics" in page.text
    assert in_order(page.text, "startx", "characters left out", "xend")
    assert in_order(page.text, "119 +119", "116 +116", "103 +103", "100 +99.8", "12 between them")


def test_a_run_that_has_just_started_in_a_bucket(tmp_path):
    with workdirs.simulated_bucket(tmp_path):
        path = write_report([workdirs.make_workdir("gs://bucket/run")])
        text = Page(path).text
    assert str(path) == "gs://bucket/run/report.html"
    assert "Not evaluated" in text and "No step has been recorded yet" in text


def test_a_folder_that_is_not_a_workdir_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a workdir"):
        write_report([tmp_path])
    assert not list(tmp_path.iterdir())
