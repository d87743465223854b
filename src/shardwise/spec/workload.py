"""Defines the workload, which says what is computed, however it is split over devices."""

from typing import Any, Literal, Self

from msgspec.structs import force_setattr

from shardwise.spec.record import Record
from shardwise.spec.stack import MEGATRON, SHARDWISE, STACKS, Kernels, Stack, Task, check_kernels, parse_stack
from shardwise.spec.zero import ZeroConfig

DType = Literal["float32", "bfloat16", "float16"]
Precision = Literal["fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true", "bf16-master", "fp16-master"]
Optimizer = Literal["adamw", "adam", "sgd", "sgd-momentum", "rmsprop", "adagrad", "adafactor", "adamw-8bit"]
OptimizerImpl = Literal["fused", "foreach", "loop"]
AttentionImpl = Literal["sdpa", "flash", "eager"]
Recurrence = Literal["torch", "fused"]
Quantize = Literal["nf4", "int8"]
# When stock code holds in fp32 what a quantized model has in 16 bits: as peft prepares it for training, only its tables
# and only while it loads, or not at all.
Upcast = Literal["always", "loading", "never"]
SERVED_FORMATS = ("fp8", "awq", "gptq", "nvfp4")  # what `--quantize` takes for vLLM

DTYPE_BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}


class Lora(Record, frozen=True, kw_only=True):
    rank: int
    targets: tuple[str, ...] = ()  # module name endings, as peft takes them; none means every linear but the head
    dropout: float = 0.0
    alpha: int | float = 8  # peft's default

    @property
    def scale(self) -> float:
        """Return the factor by which an adapter's output is multiplied."""
        return self.alpha / self.rank


class Workload(Record, frozen=True, kw_only=True, cache_hash=True):
    task: Task
    seq: int  # the prompt's length, in generation
    precision: Precision
    new_tokens: int = 0
    padded: bool = False  # a batch's prompts differ in length, so attention needs a mask for each
    optimizer: Optimizer = "adamw"
    optimizer_impl: OptimizerImpl = "fused"
    attention: AttentionImpl = "sdpa"
    recurrence: Recurrence = "torch"
    lora: Lora | None = None
    quantize: Quantize | None = None
    upcast: Upcast = "always"
    fp8: bool = False  # the blocks' matrix products
    compile: bool = False
    zero: ZeroConfig | None = None  # under DeepSpeed, and only there
    # Either of these two follows from the other. Plans that name no stack were made for shardwise or for Megatron.
    kernels: Kernels | None = None
    stack: str = ""

    def __post_init__(self) -> None:
        if not self.stack:
            force_setattr(self, "stack", (MEGATRON if self.kernels == "fused" else SHARDWISE).name)
        elif self.stack not in STACKS:
            force_setattr(self, "stack", parse_stack(self.stack))
        if self.kernels is None:
            force_setattr(self, "kernels", self.facts.kernels)
        else:
            check_kernels(self.stack, self.kernels)
        force_setattr(self, "zero", (self.zero or ZeroConfig()) if self.facts.gradients.zero_engine else None)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. The kernels follow a new stack, and the stack new kernels."""
        if "stack" in changes:
            changes = {"kernels": None, **changes}
        elif changes.get("kernels", self.kernels) != self.kernels:
            changes["stack"] = ""
        return super().replace(**changes)

    @property
    def facts(self) -> Stack:
        """Return the facts of the stack that runs this workload."""
        return STACKS[self.stack]

    @property
    def compute_dtype(self) -> DType:
        """Return the dtype that matrix products run in."""
        if self.precision == "fp32":
            return "float32"
        return "bfloat16" if self.precision.startswith("bf16") else "float16"

    @property
    def weight_dtype(self) -> DType:
        """Return the dtype of the model's own parameters."""
        return "float32" if self.autocast else self.compute_dtype

    @property
    def autocast(self) -> bool:
        """Say whether fp32 weights run under autocast. Lean QLoRA has none: all but its adapters is in 16 bits."""
        is_lean_qlora = self.quantize and self.task == "train" and self.facts.layers.lean_backward
        return self.precision.endswith("-mixed") and not is_lean_qlora

    @property
    def master_weights(self) -> bool:
        """Say whether the optimizer works on an fp32 copy of 16-bit weights."""
        return self.precision.endswith("-master")
