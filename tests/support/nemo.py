"""NeMo Automodel's reading of a MiMo folder. It patches transformers, so it needs a process of its own."""

import json


def _load(folder, release):
    """Its model of the folder's config, and the folder's tensors as its adapter decodes them."""
    import safetensors.torch
    import torch
    from nemo_automodel.components.models.mimo_v2_flash.config import MiMoV2Config
    from nemo_automodel.components.models.mimo_v2_flash.model import MiMoV2ForCausalLM
    from nemo_automodel.components.models.mimo_v25.state_dict_adapter import MiMoV2StateDictAdapter

    fields = json.loads((folder / "config.json").read_text())
    fields |= {"vision_config": None, "torch_dtype": "float32", "dtype": "float32"}
    model = MiMoV2ForCausalLM(MiMoV2Config(**fields, name_or_path=str(folder))).float().eval()
    stored = {k: v for path in folder.glob("model_pp*") for k, v in safetensors.torch.load_file(path).items()}
    adapter = model.state_dict_adapter
    if release == "v2.5":  # Its index does not count the shards, and this adapter knows them.
        adapter = MiMoV2StateDictAdapter(model.config, adapter.moe_config, adapter.backend, torch.float32)
    if release == "v2-flash":
        _fuse_global_qkv(stored, adapter, fields["num_key_value_heads"])
    return model, adapter.from_hf({k: v for k, v in stored.items() if k.startswith(("model.", "lm_head."))})


def _fuse_global_qkv(stored, adapter, kv_heads):
    """NeMo gives V2-Flash's global K and V a grid each. Regrouped by head, they are shards that it knows."""
    import torch

    adapter.checkpoint_tp_size = kv_heads
    for suffix in ("weight", "weight_scale_inv"):
        parts = [stored.pop(f"model.layers.0.self_attn.{x}_proj.{suffix}").chunk(kv_heads) for x in "qkv"]
        rows = [part for shard in zip(*parts, strict=True) for part in shard]
        stored[f"model.layers.0.self_attn.qkv_proj.{suffix}"] = torch.cat(rows)


def decoded(folder, release):
    model, state = _load(folder, release)
    return {name: x.float().numpy() for name, x in model.state_dict_adapter.to_hf(state).items()}


def logits(folder, release, tokens):
    import torch

    model, state = _load(folder, release)
    model.load_state_dict(state)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return model(torch.tensor(tokens)).logits.numpy()
