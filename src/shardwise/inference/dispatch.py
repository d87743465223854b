"""Carries activations between the devices of a model that lies on several."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate.utils import find_device, send_to_device
from torch import nn

from shardwise.console import warn
from shardwise.inference.offload.streamer import LoadTarget
from shardwise.modeling import compat
from shardwise.modeling.blocks import find_blocks
from shardwise.spec.errors import InputError


def spread(model: nn.Module, target: LoadTarget) -> None:
    """Send each piece its inputs, and the model's outputs back to where its inputs came from."""
    skip = compat.unmoved_arguments(model)
    modules = dict(model.named_modules())
    if len(target.devices) > 1:
        for name in target.device_map.keys() & modules.keys():
            modules[name].register_forward_pre_hook(partial(_send, target.device(name), skip), with_kwargs=True)
    origins: list[torch.device | None] = [None]

    def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
        origins[0] = find_device([args, kwargs])
        return _send(home(model), skip, module, args, kwargs)

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        return output if origins[0] is None else send_to_device(output, origins[0], skip_keys=skip)

    model.register_forward_pre_hook(enter, with_kwargs=True)
    model.register_forward_hook(leave)


def home(model: nn.Module) -> torch.device:
    """Return the device that a model's inputs belong on."""
    return next(model.parameters()).device


def _send(device: torch.device, skip: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return send_to_device(args, device), send_to_device(kwargs, device, skip_keys=skip)


def prove(model: nn.Module, target: LoadTarget, probe: Callable[[], object]) -> None:
    """Run `probe` now, so that code which mixes devices is mended or named before any real work.

    A parent may join what its blocks return, as ChatGLM stacks their caches. Then every block's outputs go home.
    """
    if _clash(model, probe) is None:
        return
    for name in find_blocks(model):
        block = model.get_submodule(name)
        block.register_forward_pre_hook(partial(_send, target.device(name), None), with_kwargs=True)
        block.register_forward_hook(lambda module, args, output: send_to_device(output, home(model)))
    if (clash := _clash(model, probe)) is not None:
        name, error = clash
        devices = " and ".join(map(str, target.devices.values()))
        raise InputError(
            f"{name} mixes tensors from {devices}: {str(error).splitlines()[0]}",
            "this model's code needs one GPU: use --num-gpus 1, and what does not fit is streamed",
        ) from error
    warn(f"this model joins its blocks' outputs, so its whole cache lies on {home(model)}, beyond the plan's share")


def _clash(model: nn.Module, probe: Callable[[], object]) -> tuple[str, RuntimeError] | None:
    """Run `probe`, and return the innermost module that met tensors on two devices, with its error, if any did."""
    running: list[str] = []
    handles = []
    for name, module in model.named_modules():
        label = f"`{name}` ({type(module).__name__})" if name else type(module).__name__
        handles.append(module.register_forward_pre_hook(lambda *_, label=label: running.append(label)))
        handles.append(module.register_forward_hook(lambda *_: running.__delitem__(-1)))
    try:
        with torch.no_grad():
            probe()
    except RuntimeError as error:
        if "device" not in str(error) or isinstance(error, torch.OutOfMemoryError):
            raise
        return (running[-1] if running else type(model).__name__), error
    finally:
        for handle in handles:
            handle.remove()
    return None
