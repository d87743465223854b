"""Saves and loads checkpoints for training loops of your own, in one process or on every rank of torch.distributed."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import listed
from shardwise.checkpoint.lora import keys
from shardwise.checkpoint.store.engines import ENGINE, ShardedState, engine_of
from shardwise.checkpoint.store.optimizer_state import SavedOptimizer, optimizer_state
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import MODEL, OPTIMIZER, SavedStep, is_step
from shardwise.checkpoint.store.saver import SaveGroup, Saver, model_assets
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.checkpoint.weights import existing, newest, open_weights
from shardwise.console import warn
from shardwise.modeling.names import clean_name, cleaned
from shardwise.spec.commands.checkpoint import Loaded
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike


class Writer:
    """A writer saves steps into a run's folder, which it locks until it is closed. Use it in a `with`, on every rank.

    `keep` leaves that many of the newest steps, and the best by validation loss. In the `background`, `save` returns
    once the state is copied to RAM; a failure is raised by the next call, or on leaving the `with`.
    """

    def __init__(
        self, folder: PathLike, *, keep: int | None = None, tokenizer: Any = None, background: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        with ExitStack() as stack:
            lock = stack.enter_context(ExitStack())  # entered first, so that it outlasts the last save
            self._saver = stack.enter_context(Saver(folder, keep=keep, background=background))
            self._saver.ranks.first(lambda: lock.enter_context(self._saver.run.claim(resume=True)).path)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def save(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        step: int,
        extra: Any = None,
        validation_loss: float | None = None,
    ) -> Path:
        """Save `step-N`, with each rank's random state. `extra` is anything that `weights_only=True` loads."""
        saver = self._saver
        saver.wait()
        saver.ranks.first(lambda: _check_order(saver.run, step))
        if not saver.assets and saver.ranks.rank == 0:
            saver.assets = _assets(model, self._tokenizer)
        state = _state(model, optimizer)
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        random = {"cpu": torch.get_rng_state(), "cuda": cuda}
        saver.save(step, state, extra=extra, rank_extra={"random": random}, validation_loss=validation_loss)
        return saver.run.path / f"step-{step}"

    def wait(self) -> None:
        """Return once every step so far is on disk."""
        self._saver.wait()


def save(
    folder: PathLike,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    step: int,
    extra: Any = None,
    keep: int | None = None,
    validation_loss: float | None = None,
) -> Path:
    """Save `folder/step-N`, and return once it is on disk and verified. `Writer` does the same in the background."""
    with Writer(folder, keep=keep, background=False) as writer:
        return writer.save(model, optimizer, step=step, extra=extra, validation_loss=validation_loss)


def load(path: PathLike, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Loaded:
    """Fill `model`, which may be wrapped or sharded, from any checkpoint. Call it on every rank.

    With `optimizer`, it resumes: the newest whole step gives the optimizer's state and torch's random state too.
    """
    place = existing(path)
    ranks = SaveGroup()
    try:
        step, warnings = ranks.first(lambda: _find(place))
    finally:
        ranks.close()
    if optimizer is not None and step is None:
        raise InputError(f"{place} is not a step or run that shardwise saved", "load the model without an optimizer")
    if ranks.rank == 0:
        for warning in warnings:
            warn(warning)
    engine = engine_of(model, optimizer)
    number: int | None
    # On one rank an engine's model is whole, so a step that has other names may still suit the model itself.
    if engine and step and (ranks.count > 1 or engine.weight_views().keys() <= _stored_weights(step).keys()):
        _load_engine(step, engine, with_optimizer=optimizer is not None)
        source, number = step.path, step.number
    else:
        saved = SavedOptimizer(step, optimizer, _names(model)) if step and optimizer else None
        weights = _load_model(step.path if step else place, model, verify=step is None)
        source, number = weights.path, weights.step
        if saved:
            saved.load()
        if engine:
            engine.adopt_weights()
    if step and optimizer:
        _restore_random(step, ranks)
    return Loaded(path=str(source), step=number, extra=step.extra() if step else None, warnings=warnings)


def _load_model(place: Path, model: nn.Module, *, verify: bool) -> Weights:
    from shardwise.checkpoint.matching import match_weights  # transformers takes seconds to import

    if any(tensor.is_meta for tensor in model.parameters()):
        raise InputError("the model has parameters on the meta device", "call `model.to_empty(device=...)` first")
    if _peft_config(model) is not None:
        weights = newest(place, checksums=verify)
        _load_adapters(weights, model)
        return weights
    weights = open_weights(place, verify=verify)
    sources = match_weights(weights, model, may_untie=False)
    targets = cleaned(model.state_dict(keep_vars=True))
    for name in {id(targets[name]): name for name in sources}.values():
        sources[name].fill(targets[name])
    return weights


def _load_engine(step: SavedStep, engine: ShardedState, *, with_optimizer: bool) -> None:
    """Load this rank's shards under any layout. Nothing changes unless the step has them all."""
    saved = SavedOptimizer(step, engine.optimizer, engine.optimizer_names()) if with_optimizer else None
    stored, views = _stored_weights(step), engine.weight_views()
    for name, view in views.items():
        if name not in stored or stored[name].shape != tuple(view.shape):
            raise InputError(f"{step.path} and the model differ in {name}", "use the model that it was saved from")
    if extra := sorted(stored.keys() - engine.weight_names()):
        raise InputError(
            f"{step.path} holds {listed(extra)}, which the model lacks", "use the model that it was saved from"
        )
    if saved:
        state = engine.state()
        saved.fill(state[OPTIMIZER])
        if f"{ENGINE}.steps" in step.tensors:
            step.load_into({ENGINE: state[ENGINE]})
        engine.load_state(state)
    for name, view in views.items():
        stored[name].fill(view)
    engine.publish_weights()


def _stored_weights(step: SavedStep) -> dict[str, StoredTensor]:
    return keys.plain_names(step.weights(checksums=False).tensors)


def _state(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    engine = engine_of(model, optimizer)
    if optimizer is None:
        return {MODEL: engine.weight_views() if engine else _saved_state(model)}
    if engine is None:
        return {MODEL: _saved_state(model), OPTIMIZER: optimizer_state(optimizer, _names(model))}
    state = engine.state()
    return state | {OPTIMIZER: optimizer_state(optimizer, engine.optimizer_names(), state[OPTIMIZER])}


def _find(place: Path) -> tuple[SavedStep | None, tuple[str, ...]]:
    if place.is_dir() and is_step(place):
        SavedStep(place).weights(checksums=True).whole()
        return SavedStep(place), ()
    return RunFolder(place).newest_whole()


def _check_order(run: RunFolder, step: int) -> None:
    """Refuse to save behind a later whole step, since a run would resume from that one in place of this."""
    for later in run.steps():
        if isinstance(step, int) and later.number > step and not later.faults():
            raise InputError(
                f"{run.path} already holds a run, saved up to step {later.number:,}; this is step {step:,}",
                "continue it with `load`, or give another folder",
            )


def _names(model: nn.Module) -> dict[torch.Tensor, str]:
    return {parameter: name for name, parameter in model.named_parameters()}


def _peft_config(model: nn.Module) -> Any:
    configs = next((vars(part).get("peft_config") for part in model.modules() if "peft_config" in vars(part)), None)
    if configs and set(configs) != {"default"}:
        raise InputError(f"the model has the adapters {sorted(configs)}", "keep one, under peft's default name")
    return configs["default"] if configs else None


def _saved_state(model: nn.Module) -> dict[str, Any]:
    """Return the state dict to save. Of a model with adapters, that is only what is trained."""
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    if _peft_config(model) is None:
        return state
    trained = {name for name, value in state.items() if getattr(value, "requires_grad", False)}
    return {
        name: value
        for name, value in state.items()
        if name in trained or keys.is_adapter(name) or "modules_to_save" in name
    }


def _load_adapters(weights: Weights, model: nn.Module) -> None:
    stored, targets = keys.plain_names(weights.tensors), keys.plain_names(cleaned(_saved_state(model)))
    for name in sorted(targets.keys() | filter(keys.is_adapter, stored)):
        if name not in stored or name not in targets or stored[name].shape != tuple(targets[name].shape):
            raise InputError(f"{weights.path} and the model differ in {name}", "give the model the same adapter config")
    for name, target in targets.items():
        stored[name].fill(target)


def _assets(model: nn.Module, tokenizer: Any) -> dict[str, bytes]:
    """Return a transformers model's config and tokenizer files, looking through wrappers that keep its names."""
    adapter = _peft_config(model)
    outer = {"own", "base_model.model.own"} if adapter else {"own"}
    inner = [part for name, part in model.named_modules() if clean_name(f"{name}.own".lstrip(".")) in outer]
    config: Any = copy.deepcopy(getattr(inner[-1], "config", None))
    if not hasattr(config, "save_pretrained"):
        return model_assets(None, tokenizer)
    config.architectures = [type(inner[-1]).__name__.removeprefix("FSDP")]  # fully_shard makes a subclass
    return model_assets(config, tokenizer, getattr(inner[-1], "generation_config", None)) | model_assets(adapter)


def _restore_random(step: SavedStep, ranks: SaveGroup) -> None:
    saved = step.rank_extra(ranks.rank)
    if step.ranks == ranks.count and isinstance(saved, Mapping) and "random" in saved:
        torch.set_rng_state(saved["random"]["cpu"])
        if saved["random"]["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(saved["random"]["cuda"])
