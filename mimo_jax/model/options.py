"""The `model` section of a config: where a run's model comes from, and how it is computed."""

import dataclasses
from typing import Literal

from jax.sharding import Mesh

from mimo_jax.errors import at_least, require
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.execution import MAX_EXPERT_CAPACITY, Execution, Kernels, Remat
from mimo_jax.model.lora import LoraConfig
from mimo_jax.model.parameters import Precision


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    source: str | None = None  # A hub id, a Hugging Face folder, a workdir or DIR@STEP.
    architecture: ModelConfig | None = None  # Without a source: start from random weights,
    alphabet: str = ""  # with a token for each of these characters,
    merges: int = 0  # and up to so many longer ones, learnt from the tasks;
    tokenizer: str | None = None  # or with this model's tokenizer. By default, one is trained on the texts.
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # A run stores the type that "auto" chose.
    mxfp4: bool = False
    mxfp4_exponent_span: int | None = None
    kernels: Kernels = "auto"
    remat: Remat = "matmuls"
    unroll: bool = False
    expert_capacity: float = Execution.expert_capacity

    def __post_init__(self) -> None:
        at_least(self, 0, "mxfp4_exponent_span", "merges")
        most = MAX_EXPERT_CAPACITY
        require(self, "expert_capacity", 0 < self.expert_capacity <= most, f"above 0 and at most {most}")

    def execution(self, mesh: Mesh) -> Execution:
        return Execution(mesh, self.kernels, self.remat, self.unroll, self.expert_capacity)

    @property
    def precision(self) -> Precision:
        return Precision(self.dtype_on(None), self.mxfp4, self.mxfp4_exponent_span)

    def dtype_on(self, mesh: Mesh | None) -> Literal["float32", "bfloat16"]:
        """The compute type on these devices, or with None on JAX's default ones."""
        return Execution(mesh, self.kernels).faster_dtype if self.dtype == "auto" else self.dtype

    def rounded_as(self, other: Precision) -> "ModelOptions":
        """These options, with the experts rounded as another model rounds them."""
        return dataclasses.replace(self, mxfp4=other.mxfp4, mxfp4_exponent_span=other.mxfp4_exponent_span)
