import jax
import pytest
from jax.experimental.pallas import tpu as pltpu
from support import tpu

from mimo_jax.chips import chip
from mimo_jax.training.planning.gpus import GPUS


def test_unknown_kinds_have_no_figures():
    assert chip(jax.devices()[0].device_kind) is None
    assert chip("NVIDIA H1000") is None


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_openxlas_figures_agree_with_nvidias(gpu):
    assert gpu.memory == pytest.approx(chip(gpu.kind).memory, rel=0.012)
    assert gpu.bandwidth == pytest.approx(chip(gpu.kind).memory_bandwidth, rel=0.005)


@pytest.mark.parametrize(
    ("kind", "version", "cores"),
    [
        ("TPU v5 lite", "v5e", 1),
        ("TPU v5", "v5p", 2),
        ("TPU v6 lite", "v6e", 1),
        ("TPU7x", "7x", 1),
    ],
)
def test_pallas_has_the_same_figures_for_each_core(kind, version, cores):
    ours, theirs = chip(kind), pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(version), cores)
    assert ours.memory == pytest.approx(cores * theirs.hbm_capacity_bytes, rel=0.02)
    assert ours.flops == pytest.approx(cores * theirs.bf16_ops_per_second, rel=0.01)
    # For v5p, Pallas lists 2,460 GB/s and Google Cloud 2,765.
    assert ours.memory_bandwidth == pytest.approx(cores * theirs.mem_bw_bytes_per_second, rel=0.13)


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("topology", "devices"),
    [("v5e:2x2", 4), ("v5p:2x2x1", 4), ("v6e:2x2", 4), ("tpu7x:2x2x1", 8)],
)
def test_libtpu_names_the_kinds_so(topology, devices):
    found = tpu.tpu_devices(topology)
    assert (chip(found[0].device_kind).name, len(found)) == (topology.partition(":")[0], devices)
