"""Runs a plain model on random tokens, so that measuring and tracing share one forward pass and one generation."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers

from shardwise.modeling.blocks import has_own_code
from shardwise.modeling.kernels import choose_kernels, target_of
from shardwise.modeling.lora import add_lora
from shardwise.modeling.quantize import Quantizer
from shardwise.modeling.skeleton import restore_buffers, saved_buffers, skeleton_for
from shardwise.spec.errors import InputError
from shardwise.spec.model import Model
from shardwise.spec.workload import Workload

_WEIGHT_RANGE = 0.035  # uniform, with transformers' usual standard deviation of 0.02
_SPECIAL_TOKENS = 3  # padding, start and end, at the head of most vocabularies


def skeleton(model: Model, workload: Workload) -> Any:
    """Build the model in the workload's type and attention, with its parameters on the meta device."""
    module = skeleton_for(model, workload)
    for config in (module.config, module.config.get_text_config(), getattr(module, "generation_config", None)):
        if config is not None:
            config.use_cache = workload.task == "generate"
    if workload.task == "generate" and not module.can_generate():
        raise InputError(f"a {model.id.model_type} model does not generate text", "use --task forward or --task train")
    return module


def fill(module: Any, workload: Workload, device: torch.device) -> None:
    """Give a skeleton random weights on `device`, with the workload's quantization and adapters. Ties are kept."""

    def draw(name: str, out: torch.Tensor, start: Sequence[int]) -> None:
        randomize(out)

    quantizer = workload.quantize and Quantizer(module, workload.quantize, getattr(torch, workload.compute_dtype))
    if workload.lora:
        add_lora(module, workload.lora)
    if quantizer:
        quantizer.fill(module, draw, device)
    made: dict[torch.Tensor, torch.nn.Parameter] = {}
    for name, old in list(module.named_parameters(remove_duplicate=False)):
        if old.is_meta:
            if old not in made:
                made[old] = torch.nn.Parameter(randomize(torch.empty_like(old, device=device)), old.requires_grad)
            owner, _, own = name.rpartition(".")
            setattr(module.get_submodule(owner), own, made[old])
    restore_buffers(module, saved_buffers(module), device)
    choose_kernels(module, workload, target_of(device))
    module.eval()


def randomize(weight: torch.Tensor) -> torch.Tensor:
    """Fill a weight with values of ordinary size, so that no kernel meets the slow paths of overflow or denormals."""
    return weight.uniform_(-_WEIGHT_RANGE, _WEIGHT_RANGE) if weight.dim() > 1 else weight.fill_(1)


def random_tokens(module: Any, rows: int, length: int, device: torch.device | str = "cpu") -> torch.Tensor:
    vocab = module.config.get_text_config().vocab_size
    return torch.randint(_SPECIAL_TOKENS if vocab > _SPECIAL_TOKENS else 0, vocab, (rows, length), device=device)


def prefill_chunks(length: int, chunk: int) -> list[int]:
    whole, rest = divmod(length, chunk or length)
    return [chunk or length] * whole + ([rest] if rest else [])


def run_forward(module: Any, tokens: torch.Tensor, workload: Workload) -> None:
    """Run one forward pass without gradients or KV cache, with logits at every position."""
    decoder = {"decoder_input_ids": tokens} if module.config.is_encoder_decoder else {}
    with torch.no_grad(), _autocast(tokens.device, workload):
        module(input_ids=tokens, **decoder)


def run_generation(
    module: Any, tokens: torch.Tensor, workload: Workload, chunks: Sequence[int] = (), **options: Any
) -> None:
    """Generate exactly `workload.new_tokens` greedy tokens, after prefilling the prompt in `chunks`."""
    if len(chunks) > 1 and not module.config.is_encoder_decoder:
        options["prefill_chunk_size"] = chunks[0] if list(chunks) == prefill_chunks(sum(chunks), chunks[0]) else chunks
    if workload.padded and len(tokens) > 1 and not has_own_code(module):  # which gets no mask in a real run
        options["attention_mask"] = mask = torch.ones_like(tokens)
        mask[-1, : tokens.shape[1] // 2] = 0
    count = workload.new_tokens
    with _autocast(tokens.device, workload):
        module.generate(tokens, do_sample=False, min_new_tokens=count, max_new_tokens=count, **options)


@contextlib.contextmanager
def passes_marked(module: torch.nn.Module, phases: Iterable[str], mark: Callable[[str], None]) -> Iterator[None]:
    """Call `mark` with the next of `phases` as each pass through `module` begins, while there are any."""
    remaining = iter(phases)

    def begin(*_: object) -> None:
        if (phase := next(remaining, None)) is not None:
            mark(phase)

    with module.register_forward_pre_hook(begin):
        yield


@contextlib.contextmanager
def transformers_quiet() -> Iterator[None]:
    """Silence transformers, whose advice on padding, kernels and caches does not apply to random tokens."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def _autocast(device: torch.device, workload: Workload) -> contextlib.AbstractContextManager[object]:
    if not workload.autocast:
        return contextlib.nullcontext()
    return torch.autocast(device.type, getattr(torch, workload.compute_dtype))
