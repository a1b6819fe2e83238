"""How often a step runs each program, and the least time that each could take on the published peaks.

The step is the largest that the config allows: every prompt and completion is at its limit, no group
is filtered out, and no draft is accepted. It is of text, so the encoders do not run.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from mimo_jax.chips import Chip
from mimo_jax.model.encoders.embedding import encoders_of
from mimo_jax.model.flops import forward_flops, training_flops, weight_gradient_flops
from mimo_jax.model.parameters import ENCODERS, Parameter, map_parameters, parameter_shardings
from mimo_jax.shapes import laid_out
from mimo_jax.sizes import ceil_div
from mimo_jax.training.planning.memory import Usage, shard_bytes
from mimo_jax.training.programs import Programs

_FLOAT32_PASSES = 6  # A TPU makes a float32 product from this many in bfloat16.


@dataclasses.dataclass(frozen=True)
class Workload:
    """One RL step."""

    programs: Programs

    @property
    def sequences(self) -> int:
        return self.programs.config.rollout.prompts * self.programs.config.rollout.group_size

    def runs(self, program: str) -> int:
        """How often a step runs the program. A run of `decode` makes one token for every slot."""
        if program.rpartition("_")[2] in ENCODERS:
            return 0
        if program == "accumulate":
            return ceil_div(math.ceil(self._rows), self.programs.shape.rows)
        rollout, capacity = self.programs.config.rollout, self.programs.capacity
        prompt, new = rollout.max_prompt_tokens, rollout.max_new_tokens
        if program == "accumulate_drafter" and (online := self.programs.online):
            contexts = online.shape.rows * max(1, online.shape.tokens // (prompt + new))
            return ceil_div(min(online.stage.options.batch, self.sequences), contexts)
        waves = ceil_div(self.sequences, capacity.lanes * capacity.slots)
        intakes = ceil_div(rollout.prompts, capacity.lanes * capacity.prompt_rows)
        chunks = intakes * ceil_div(prompt, capacity.chunk)
        return {"prefill": chunks, "fork": max(waves, intakes), "decode": waves * new}.get(program, 1)

    @property
    def _rows(self) -> float:
        rollout, shape = self.programs.config.rollout, self.programs.shape
        prompt, new = rollout.max_prompt_tokens, rollout.max_new_tokens
        if not shape.share_prefixes:
            return self.sequences / max(1, shape.tokens // (prompt + new))
        if (group := prompt + rollout.group_size * new) <= shape.tokens:
            return rollout.prompts / (shape.tokens // group)
        return self.sequences / max(1, (shape.tokens - prompt) // new)

    def flops(self, program: str) -> float:
        """The FLOPs of all of the program's runs in a step, on all devices."""
        model, rollout = self.programs.model, self.programs.config.rollout
        prompt, new = rollout.max_prompt_tokens, rollout.max_new_tokens
        prompts = rollout.prompts * forward_flops(model, prompt, 0)
        completions = self.sequences * forward_flops(model, prompt + new, new, cached=prompt)
        if program == "accumulate":
            total, copies = self.sequences * training_flops(model, prompt + new, new), self.sequences
            if self.programs.shape.share_prefixes:
                total, copies = 3 * (prompts + completions), rollout.prompts
            frozen = weight_gradient_flops(
                model, copies * prompt + self.sequences * new, self.sequences * new
            )
            return total - frozen if self.programs.adapts else total
        if program == "accumulate_drafter":  # The backbone's forward pass alone.
            contexts = min(self.programs.config.online_draft.batch, self.sequences)
            return contexts * forward_flops(model, prompt + new, 0)
        if program == "apply":
            return self._orthogonalising_flops
        return {"prefill": prompts, "decode": completions}.get(program, 0.0)

    @property
    def _orthogonalising_flops(self) -> float:
        config, frozen = self.programs.stage.optimizer, self.programs.stage.frozen_encoders
        if config.name not in ("muown", "muon"):
            return 0.0

        def iteration(parameter: Parameter, leaf: Any) -> float:
            if parameter.role not in ("matrix", "expert") or parameter.encoder in frozen:
                return 0.0
            short, long = sorted(leaf.shape[-2:])
            return 2.0 * leaf.size * (2 * short + short**2 / long)

        passes = _FLOAT32_PASSES if config.newton_schulz_dtype == "float32" else 1
        once = sum(jax.tree.leaves(map_parameters(iteration, self.programs.masters.backbone)))
        return passes * config.newton_schulz_steps * once

    def memory_traffic(self, program: str, sizes: Mapping[str, int]) -> float:
        """The bytes of its arrays that one run must read or write on a device. Activations are left out."""

        def total(*kinds: str) -> int:
            return sum(sizes.get(kind, 0) for kind in kinds)

        rollout = self.programs.config.rollout
        weights = (total("sampler_weights") or total("compute_weights")) - self._encoder_bytes
        filled = 1 - rollout.max_new_tokens / 2 / self.programs.capacity.max_tokens
        slots = self.programs.capacity.slots
        in_use = filled * slots / (slots + self.programs.capacity.prompt_rows)
        return {
            "publish": total("masters", "compute_weights"),
            "for_sampler": total("compute_weights", "sampler_weights"),
            "prefill": weights,
            "decode": weights * self._weights_read + in_use * total("sampler_cache"),
            "accumulate": 2 * total("compute_weights", "accumulator"),
            "apply": 2 * total("masters", "optimizer", "accumulator"),
        }.get(program, 0)

    @property
    def _encoder_bytes(self) -> int:
        """The bytes of the encoders' weights on one of the sampler's devices."""
        weights = encoders_of(self.programs.published.backbone)
        layouts = parameter_shardings(weights, self.programs.spec.execution.mesh or self.programs.mesh)
        return sum(map(shard_bytes, jax.tree.leaves(laid_out(weights, layouts))))

    @property
    def _weights_read(self) -> float:
        """The share of the experts that a turn of decoding reaches, if its tokens choose at random."""
        moe, capacity = self.programs.model.moe, self.programs.capacity
        if moe is None or not self.programs.model.moe_layers:
            return 1.0
        tokens = capacity.slots * self.programs.spec.execution.shards("experts")
        return 1 - (1 - moe.top_k / moe.experts) ** tokens


def roofline(workload: Workload, usage: Usage, sent: int, chip: Chip) -> dict[str, Any]:
    """The least time for a step's runs of one program, each of which sends `sent` bytes from a device."""
    runs = workload.runs(usage.name)
    limits = {
        "compute": workload.flops(usage.name) / workload.programs.mesh.size / chip.flops,
        "memory": runs * workload.memory_traffic(usage.name, usage.bytes) / chip.memory_bandwidth,
        "interconnect": runs * sent / chip.interconnect_bandwidth,
    }
    bound = max(limits, key=limits.__getitem__)
    return {"seconds": limits[bound], "bound": bound, "limits": limits}
