"""Xiaomi's layouts against other readers: NeMo Automodel, transformers and PyTorch."""

import concurrent.futures
import importlib.util
import multiprocessing

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from support import nemo
from support import released as xiaomi
from support.models import MIMO, logits, random_params

import mimo_jax
from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint.huggingface import mask_file
from mimo_jax.errors import UserError
from mimo_jax.model.parameters import ENCODERS

pytestmark = pytest.mark.oracle
TOKENS = np.random.default_rng(0).integers(0, MIMO.vocab_size, (1, 12))


@pytest.fixture(scope="module")
def apart():
    """Calls a function in another process."""
    if not importlib.util.find_spec("nemo_automodel"):
        pytest.skip("nemo-automodel is not installed")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


def assert_nemo_decodes_the_same(apart, folder, release):
    theirs = apart(nemo.decoded, folder, release)
    weights = hf.open_backbone(folder, hf.read_card(folder).config)
    ours = {
        tensor.name: np.float32(weights(tensor))
        for tensor in weights.tensors
        if not tensor.path.startswith(ENCODERS)
    }
    for name in [name for name in theirs if "qkv_proj" in name]:
        ours[name] = np.concatenate([ours.pop(name.replace("qkv", part)) for part in "qkv"])
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], name)


@pytest.mark.parametrize("release", xiaomi.RELEASES)
def test_nemo_decodes_a_release_and_our_encoding_of_it_as_we_do(apart, tmp_path, release):
    xiaomi.write_release(folder := tmp_path / "in", release)
    assert_nemo_decodes_the_same(apart, folder, release)
    card = hf.read_card(folder)
    hf.export(card, random_params(card.config), tmp_path / "out", carry="none")
    assert_nemo_decodes_the_same(apart, tmp_path / "out", release)


@pytest.mark.parametrize("model", ["v2.6-pro", "ours"])
def test_nemos_model_computes_what_ours_does(apart, tmp_path, model):
    """transformers cannot express Pro's heads. A model of ours also tests the config that we write."""
    folder = tmp_path / "model"
    if model == "ours":
        hf.export(hf.ModelCard(MIMO), random_params(MIMO), folder, layout="v2.6")
    else:
        xiaomi.write_release(folder, model)
    expected = apart(nemo.logits, folder, model, TOKENS)
    config = hf.read_card(folder).config
    np.testing.assert_allclose(logits(config, hf.read_params(folder, config), TOKENS), expected, atol=1e-4)


def test_transformers_loads_a_release_once_it_is_exported_plain(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    xiaomi.write_release(folder := tmp_path / "in", "v2.6-flash")
    mimo_jax.export(folder, tmp_path / "out", layout="plain")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", attn_implementation="eager")
    with torch.no_grad():
        expected = theirs(torch.tensor(TOKENS)).logits.numpy()
    config = hf.read_card(folder).config
    np.testing.assert_allclose(logits(config, hf.read_params(folder, config), TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_mask_files_are_those_of_pytorch(tmp_path, dtype):
    torch, path = pytest.importorskip("torch"), epath.Path(tmp_path / "mask_embedding.pt")
    vector = torch.linspace(-2, 2, 9).to(getattr(torch, dtype))
    for saved in (vector, vector[None], torch.nn.Parameter(vector)):
        torch.save({"embedding": saved, "mask_token_id": 151675}, path)
        found = mask_file.read_mask(path, 9)
        assert found.dtype == jnp.dtype(dtype) and np.float32(found).tolist() == vector.tolist()
    mask_file.write_mask(path, found, 151675)
    loaded = torch.load(path, weights_only=True)
    assert loaded["mask_token_id"] == 151675 and torch.equal(loaded["embedding"], vector)
    torch.save(
        {"embedding": torch.ones(2, 9)[1]}, path
    )  # A view, which is saved with all that it is part of.
    with pytest.raises(UserError, match=r"it holds 18.*clone"):
        mask_file.read_mask(path, 9)
