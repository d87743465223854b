"""Replays a Python loop of any length in the time of a few turns."""

from collections.abc import Callable

from shardwise.cost.replay.autograd.tape import Tape, Tensor

_REPLAYED = 3  # the first turn, one that stands for all in the middle, and the last


def loop(run: Tape, turns: int, carried: Tensor, turn: Callable[[Tensor, bool], Tensor]) -> Tensor:
    """Replay `carried = turn(carried, is_last)` so many times. Pass `carried` as the only reference to it."""
    for index in range(min(turns, _REPLAYED)):
        if index != 1 or turns <= _REPLAYED:
            carried = turn(carried, index == min(turns, _REPLAYED) - 1)
            continue
        middle = _Middle(run, turns - 2)
        carried = turn(carried, False)
        middle.close()
    return carried


class _Middle:
    """This repeats what one turn launches and saves, in the forward and the backward pass."""

    def __init__(self, run: Tape, times: int) -> None:
        self._run, self._times = run, times
        self._live_bytes, self._first_kernel = run.allocator.total, len(run.allocator.kernels)
        self._holder = run.on_backward(self._repeat_kernels) if run.recording else None

    def close(self) -> None:
        run = self._run
        self._repeat_kernels()
        if self._holder:
            largest_bytes = run.allocator.largest_bytes  # these are many small tensors
            self._holder.saved = [
                run.new((self._times - 1) * max(run.allocator.total - self._live_bytes, 0), 1).storage
            ]
            run.allocator.largest_bytes = largest_bytes
            run.on_backward(self._mark)

    def _mark(self) -> None:
        self._first_kernel = len(self._run.allocator.kernels)

    def _repeat_kernels(self) -> None:
        repeat_kernels(self._run, self._first_kernel, self._times)


def repeat_kernels(run: Tape, first: int, times: int) -> None:
    """Count each kernel from the `first` on so many times."""
    run.allocator.kernels[first:] = [
        kernel._replace(
            moved_bytes=kernel.moved_bytes * times, flops=kernel.flops * times, launches=kernel.launches * times
        )
        for kernel in run.allocator.kernels[first:]
    ]
