import dataclasses
import json
import re

import numpy as np
import pytest
from support import workdirs
from support.chats import chat_tokenizer
from support.pages import Page
from support.runs import leave_plots_blank

from mimo_jax.errors import UserError
from mimo_jax.report import groups, plots
from mimo_jax.report.charts import MAX_CHARTS
from mimo_jax.report.html import write_report
from mimo_jax.report.rollouts import read_rollouts, write_rollouts
from mimo_jax.rl import types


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
        text, "points", "reward 5", "eval/pass_rate 0.75", "loss 0", "near 0 is normal", "grad_norm 2"
    )
    assert [f"at-{step}" in text for step in range(1, 6)] == [True, False, True, False, True]
    assert "Step 5 : 1 of 2 groups accepted" in text and "Rejected: no signal" in text
    assert "1 +0.75 2 at-5" in text and "0 -0.25 2 at-5" in text
    assert 'optimizer.name "muown"' in text and "advantage +0.75" not in text  # Its column says that.
    links = re.findall(r'<a href="#(.*?)"', path.read_text())
    assert len(links) == 4 and all(f'id="{link}"' in path.read_text() for link in links)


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


def mixed_rows(sources, steps=3):
    for step in range(1, steps + 1):
        names = [
            "staleness/mean",
            "staleness/max",
            "logprob_gap_stale",
            "grading/hack_share",
            "pool/restarts",
        ]
        names += [
            f"clip_ratio/{sign}_{side}" for sign in ("positive", "negative") for side in ("low", "high")
        ]
        names += ["experts/load_cv", "experts/peak_load", "experts/cold_share", "penalty/<i>/hit_rate"]
        row = dict.fromkeys(names, step) | {"grading/fallback": 0, "seconds": 10}
        row |= {"time/rollout": 5 + step, "time/reward": 5, "time/train": 5 - step}
        for number, name in enumerate(sources, 1):
            keys = ("share", "acceptance", "pass_rate", "staleness", "expired")
            row |= {f"source/{name}/{key}": step * number / 100 for key in keys}
            row[f"eval/source/{name}/pass_rate"] = step / 10
        yield {"stage": "rl", "step": step, **row}


def lines_by_chart(page):
    figures = re.findall("<figcaption><b>(.*?)</b>(.*?)</figure>", page.source, re.DOTALL)
    return {title: body.count('class="line ') for title, body in figures}


def test_the_table_of_sources_has_only_the_columns_of_its_stage(tmp_path):
    row = {"stage": "sft", "step": 1, "eval/source/a/pass_rate": 0.5, "eval/source/b/pass_rate": 0.25}
    page = Page(write_report([workdirs.make_workdir(tmp_path, [row])]))
    assert "Last values Source Held out a 50.0% b 25.0%" in page.text


@pytest.mark.parametrize("stage", ["rl", "sft", "a new one"])
@pytest.mark.parametrize("signals", [[], ["reward"], ["reward", "reverse_kl"]])
def test_a_section_follows_from_its_metrics_and_not_from_its_name(tmp_path, monkeypatch, stage, signals):
    leave_plots_blank(monkeypatch)
    names = ["step", "loss", "experts/load_cv", *signals]
    rows = [{"stage": stage} | dict.fromkeys(names, step) for step in (1, 2)]
    text = Page(write_report([workdirs.make_workdir(tmp_path, rows)])).text
    assert "Expert load: CV" in text and "Staleness" not in text
    assert ("near 0 is normal" in text) == (signals == ["reward"])


def test_a_mixed_run_has_a_line_for_each_source_and_its_health(tmp_path):
    workdirs.make_workdir(tmp_path, mixed_rows([*(f"s{n}" for n in range(26)), "<i>"]))
    restarts = [{"stage": None, "step": 0}, {"stage": "rl", "step": 2}]
    stored = json.loads((tmp_path / "config.json").read_text()) | {"restarts": restarts}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    page = Page(write_report([tmp_path]))
    of_sources = ("Share", "Acceptance", "Pass rate", "Held-out pass rate", "expired", "staleness")
    single = ("Expert load: CV", "Expert load: peak", "Cold experts", "Hack share", "Lost actors")
    assert lines_by_chart(page) == {
        **dict.fromkeys(of_sources, 25),
        **dict.fromkeys((*single, "Penalty hits", "Trainer against sampler"), 1),
        **{"Staleness": 2, "Clip rates": 4, "Time split": 3},
    }
    assert len(set(map(plots.line_style, range(25)))) == 25 and "i" not in page.tags
    assert "<i> 81.0% 81.0% 81.0% 30.0% 0.81 1.62" in page.text
    assert "2 smaller sources" in page.text and " s1 " not in page.text
    assert "Restarts 2 Last from rl step 2 Lost actors: 6" in page.text
    assert page.source.count('class="mark"') == page.tags.count("svg")
    assert "Constant throughout: grading/fallback 0" in page.text
    assert "Rollout 21 s 70.0% Grading 15 s 50.0% Training 9 s 30.0%" in page.text and "overlaps" in page.text


def test_a_comparison_overlays_health_and_keeps_each_runs_sources(tmp_path):
    paths = [workdirs.make_workdir(tmp_path / name, mixed_rows(name)) for name in ("ab", "abc")]
    page = Page(write_report([*paths, workdirs.make_workdir(tmp_path / "new")]))
    charts = lines_by_chart(page)
    assert (charts["clip_ratio/negative_low"], charts["staleness/max"], charts["Share"]) == (2, 2, 3)
    assert in_order(page.text, "Sources of ab ", "Sources of abc ") and "Sources of new" not in page.text


def dialogue(*turns, versions=(4,)):
    """A context of (given, generated) texts. Each turn's tokens are shared evenly among the versions."""
    tokenizer, segments = chat_tokenizer(), []
    for given, text in turns:
        tokens = np.array(tokenizer.encode(text), np.int32)
        sampled = np.array(versions)[np.arange(len(tokens)) * len(versions) // len(tokens)]
        segments += [
            types.Segment(np.array(tokenizer.encode(given))),
            types.Segment(tokens, True, versions=sampled),
        ]
    return types.Context(tuple(segments))


def viewed(workdir, samples):
    chat_tokenizer().save(workdirs.make_workdir(workdir) / "model")
    write_rollouts(workdir, 5, samples)
    return Page(write_report([workdir]))


def test_each_turn_shows_its_advantage_mask_hits_and_ages_as_text(tmp_path):
    contexts = dialogue(("Task", "<b>1"), ("<u>2", "oldnew"), versions=(2, 4)), dialogue(("Sub", "<u>3"))
    sequence = types.Sequence(contexts, "<u>4", 1.0, advantage=0.5, reasons=("<u>5", "more"), hacked=True)
    marks = [{}, {"advantage": -2.0, "hits": ("<u>6",)}, {"masked": True}]
    turns = tuple(dataclasses.replace(t, **own) for t, own in zip(sequence.turns, marks, strict=True))
    failed = types.Sequence((dialogue(("Task", "lost")),), "", failure="<u>7")
    sample = workdirs.sample_of([dataclasses.replace(sequence, turns=turns), failed, types.Sequence((), "")])
    page = viewed(tmp_path, [dataclasses.replace(sample, harness="<u>8", source="<u>9")])

    assert read_rollouts(tmp_path, 5)[0].sequences[0].reasons == sequence.reasons
    assert "u" not in page.tags and all(f"<u>{n}" in page.text for n in range(2, 10))
    assert (
        "<u>2 Turn 2, context 1 · 6 tokens · advantage -2 · age 2 to 0 <u>6 age 2 old age 0 new" in page.text
    )
    assert "Sub Turn 3, context 2 · 4 tokens · no loss · age 0 <u>3" in page.text
    assert "lost no loss · age 0 Failed: <u>7" in page.text and "Hacked" in page.text
    shades = re.findall(r'<pre class="shade (.*?)" style="--s:([\d.]+)', page.source)
    assert shades == [("up", "0.25"), ("down hit", "1.00"), ("masked", "0.00"), ("masked", "0.00")]


def test_groups_come_from_several_sources_and_may_have_expired(tmp_path):
    samples = [dataclasses.replace(group(f"from-{name}"), source=name) for name in "aaabcdefg"]
    task = types.Task(({"role": "user", "content": "Too slow"},), None, {}, "row 1")
    samples.append(types.Sample(0, task, "", (), types.EXPIRED))
    for step in (1, 2):
        write_rollouts(workdirs.make_workdir(tmp_path), step, samples)
    text = Page(write_report([tmp_path])).text
    assert "".join(re.findall(r"Accepted (\w)", text)) == "abcde" + "fgabc"
    assert "Rejected: expired main row 1 user: Too slow Its rollouts had not ended" in text


def test_a_long_rollout_is_cut_down_to_its_ends_and_its_hits(tmp_path):
    def page(count):
        context = dialogue(*(("r" * 900, f"say-{n}." + "x" * 900) for n in range(count)))
        sequence = types.Sequence((context,), "Done", 1.0)
        turns = [dataclasses.replace(t, hits=("bad",) * (n == 30)) for n, t in enumerate(sequence.turns)]
        sample = workdirs.sample_of([dataclasses.replace(sequence, turns=tuple(turns))])
        return viewed(tmp_path / str(count), [sample])

    short, long = page(60), page(240)
    assert f"{groups.MAX_TURNS} of 240 turns" in long.text and len(long.source) < len(short.source) + 200
    assert [f"say-{n}." in long.text for n in (0, 29, 30, 239)] == [True, False, True, True]


def test_a_report_replaces_only_a_page(tmp_path):
    workdir = workdirs.make_workdir(tmp_path, [{"stage": "rl", "step": 1}])
    before = (metrics := tmp_path / "metrics.jsonl").read_bytes()
    with pytest.raises(UserError, match=r"metrics\.jsonl exists and is no report"):
        write_report([workdir], metrics)
    assert metrics.read_bytes() == before
    assert write_report([workdir], tmp_path / "page") == write_report([workdir], tmp_path / "page")
