"""Decides which modes a number of devices can run, on what grids, and which sizes those grids divide."""

from math import gcd, isqrt, lcm, prod
from typing import NamedTuple

from shardwise.spec.commands.bench import MODES, TpBenchmark
from shardwise.spec.errors import InputError

EXPANSION = 4  # the MLP's inner width, in hidden sizes
# ColossalAI's choice: the most ranks that are used, and the modes that they run.
_DEFAULTS = ((8, MODES), (4, ("1d", "2d")), (2, ("1d",)), (1, ("1d",)))
_LEAST_RANKS = {"1d": 1, "2d": 4, "2.5d": 8, "3d": 8}


class Grid(NamedTuple):
    mode: str
    shape: tuple[int, ...]
    replicas: int = 1

    @property
    def ranks(self) -> int:
        return self.replicas * prod(self.shape)

    @property
    def side(self) -> int:
        return self.shape[-1]

    @property
    def batch_parts(self) -> int:
        return self.ranks // self.side

    @property
    def hidden_multiple(self) -> int:
        if self.mode == "1d":
            return self.side // gcd(self.side, EXPANSION)
        return self.side**2 if self.mode == "3d" else self.side


def choose_grids(devices: int, modes: tuple[str, ...]) -> list[Grid]:
    """Choose a grid for each mode, all on the same number of ranks, so that they can be compared."""
    if not modes:
        devices, modes = next(choice for choice in _DEFAULTS if choice[0] <= devices)
    for ranks in range(devices, 0, -1):
        if len(grids := [grid for mode in modes if (grid := _grid(mode, ranks))]) == len(modes):
            return grids
    mode = max(modes, key=_LEAST_RANKS.__getitem__)
    least = _LEAST_RANKS[mode]
    raise InputError(
        f"{mode} needs at least {least} devices, and there {'is 1' if devices == 1 else f'are {devices}'}",
        f"use --on {least}xcpu, or leave --modes out",
    )


def _grid(mode: str, ranks: int) -> Grid | None:
    if mode == "1d":
        return Grid(mode, (ranks,))
    for side in range(isqrt(ranks), 1, -1):
        copies, left = divmod(ranks, side**2)
        if left:
            continue
        if mode == "2d":
            return Grid(mode, (side, side), copies)
        if copies > 1 if mode == "2.5d" else copies == side:
            return Grid(mode, (copies, side, side))
    return None


def undivided(grid: Grid, benchmark: TpBenchmark) -> str | None:
    """Say why this grid cannot divide the benchmark's sizes, or return None if it can."""
    needs = [
        f"{flag} to be a multiple of {multiple}, not {size}"
        for flag, size, multiple in _multiples([grid], benchmark)
        if size % multiple
    ]
    return f"{grid.mode} on {grid.ranks} ranks needs {' and '.join(needs)}" if needs else None


def dividing_flags(grids: list[Grid], benchmark: TpBenchmark) -> str:
    """Return the flags that round the sizes up to ones that all of these grids divide."""
    return " ".join(
        f"{flag} {size + -size % multiple}" for flag, size, multiple in _multiples(grids, benchmark) if size % multiple
    )


def _multiples(grids: list[Grid], benchmark: TpBenchmark) -> list[tuple[str, int, int]]:
    return [
        ("--bs", benchmark.batch, lcm(*(grid.batch_parts for grid in grids))),
        ("--hid-dim", benchmark.hidden, lcm(*(grid.hidden_multiple for grid in grids))),
    ]
