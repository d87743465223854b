"""Checks that the installed torch can run on this machine's GPUs, which the driver shows whatever torch's build."""

import re
import warnings
from collections.abc import Iterable, Sequence

from shardwise.spec.errors import InputError

_WHERE = "pytorch.org/get-started/locally gives the command"
_OLDEST_IN_CUDA_13 = (7, 5)  # of compute capabilities; torch's builds for CUDA 12.6 go back to 5.0
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


def require_usable_gpus(indices: Iterable[int]) -> None:
    """Raise unless torch is built for GPUs, can start them, and has kernels for each of these."""
    import torch

    build = f"torch {torch.__version__}"
    if not (torch.version.cuda or torch.version.hip):
        raise InputError(
            f"{build} is built for CPUs only, and this run needs a GPU",
            f"install torch's build for CUDA, or for ROCm on AMD ({_WHERE}); or use --on cpu",
        )
    with warnings.catch_warnings(record=True) as heard:  # torch gives the driver's reason only as a warning
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            runtime = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
            reason = f": {str(heard[0].message).partition('. ')[0]}" if heard else ""
            raise InputError(
                f"{build} cannot start a GPU{reason}",
                f"it needs a driver for {runtime}: update the driver, or install a build for the driver's ({_WHERE})",
            )
        visible = torch.cuda.device_count()
        for index in indices:
            if index >= visible:
                raise InputError(f"local rank {index} has no GPU: torch sees {visible}", "start a rank for each GPU")
            if torch.version.cuda:  # ROCm's architectures have no such order, and can be overridden
                _require_kernels(index, build)


def _require_kernels(index: int, build: str) -> None:
    import torch

    capability, built = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    if built and not has_kernels(built, capability):
        wanted = "CUDA 12.6" if capability < _OLDEST_IN_CUDA_13 else "the newest CUDA"
        raise InputError(
            f"{build} has no kernels for GPU {index}, {torch.cuda.get_device_name(index)} "
            f"(sm_{capability[0]}{capability[1]}): it is built for {', '.join(built)}",
            f"install torch's build for {wanted} ({_WHERE})",
        )


def has_kernels(built: Sequence[str], capability: tuple[int, int]) -> bool:
    """Say whether code for one of the architectures in `built` runs on a card, by CUDA's rules of compatibility.

    A binary (`sm_80`) runs on later cards of its major version, and PTX (`compute_80`) on all later ones. The suffix
    `a` binds either to one architecture, and `f` to its major version.
    """

    def runs(form: str, major: str, minor: str, suffix: str) -> bool:
        target = int(major), int(minor)
        if suffix == "a":
            return capability == target
        return capability >= target and (capability[0] == target[0] or (form == "compute" and not suffix))

    return any(runs(*found.groups()) for name in built if (found := _ARCHITECTURE.fullmatch(name)))
