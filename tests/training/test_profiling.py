import jax
import pytest
from support import runs

import mimo_jax
from mimo_jax.model.flops import training_flops


def test_the_chosen_steps_are_traced_with_their_phases_and_scopes(project):
    sessions = project.recipe() / "profile/plugins/profile"
    assert sorted(map(str, runs.files(sessions))) == [
        f"{stage}_000003/process_0.xplane.pb" for stage in ("draft", "rl")
    ]
    content = (sessions / "rl_000003/process_0.xplane.pb").read_bytes()
    planes = jax.profiler.ProfileData.from_serialized_xspace(content).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    assert [dict(event.stats)["step_num"] for event in events if event.name == "rl"] == [3]
    phases = {"DeviceModel.publish", "sample.prefill", "sample.decode", "Worker.gradient", "Worker.apply"}
    assert phases | {"reward"} <= {event.name for event in events}
    # These are in the HLO of the programs, which the trace includes.
    for scope in (b"(window_moe)/", b"/attention/", b"/ffn/", b"(loss)/", b"/optimizer/"):
        assert scope in content


@pytest.mark.cpu  # Whose peak rate is not known.
def test_speeds_follow_from_the_stored_rollouts(project):
    workdir = project.recipe()
    row = mimo_jax.read_metrics(workdir)[-2]
    samples = mimo_jax.read_rollouts(workdir, row["step"])
    generated = sum(s.length for sample in samples for s in sample.sequences)
    assert row["speed/rollout_tokens_per_second"] * row["time/rollout"] == pytest.approx(generated)

    trained = [s for sample in samples if sample.rejection is None for s in sample.sequences]
    fed = [tuple(s.contexts[0].tokens[:-1]) for s in trained]
    lengths = list(map(len, fed))
    assert row["speed/train_tokens_per_second"] * row["time/train"] == pytest.approx(sum(lengths))
    model = mimo_jax.load_config("tiny.py:recipe").model.architecture
    unshared = training_flops(model, lengths, sum(s.length for s in trained)) / (row["time/train"] * 0.5e12)
    distinct = {tokens[:end] for tokens in fed for end in range(1, len(tokens) + 1)}
    assert 0.999 * len(distinct) / sum(lengths) <= row["speed/mfu"] / unshared < 1
    assert "speed/mfu" not in mimo_jax.read_metrics(project.plain())[-1]
