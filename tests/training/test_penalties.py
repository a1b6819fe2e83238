import pathlib

import pytest
from support.runs import train

import mimo_jax


@pytest.mark.slow
def test_penalties_from_the_command_line_reach_the_update_and_the_report(project):
    pathlib.Path("rules.py").write_text(
        "def three(text):\n    return '3' in text\n\ndef five(text):\n    return text.startswith('5')\n"
    )
    keys = {
        "three.rule": "rules.py:three",
        "three.action": "segment_penalty",
        "five.rule": "rules.py:five",
        "five.action": "mask",
    }
    train("run", "--config.steps=1", *(f"--config.penalties.{key}={x}" for key, x in keys.items()))
    (row,), plain = mimo_jax.read_metrics("run"), mimo_jax.read_metrics(project.plain())[0]
    sequences = [s for sample in mimo_jax.read_rollouts("run", 1) for s in sample.sequences]
    assert row["reward"] == plain["reward"] and row["grad_norm"] != plain["grad_norm"]
    assert (
        0
        < row["penalty/three/hit_rate"]
        == pytest.approx(sum("3" in s.text for s in sequences) / len(sequences))
    )
    flagged = [s for s in sequences if s.turns[0].hits == ("three",) and s.advantage]
    assert flagged and all(s.turns[0].advantage == min(2 * s.advantage, 0) for s in flagged)
    assert 'class="tag bad">three<' in pathlib.Path("run/report.html").read_text()
