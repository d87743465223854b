"""Replays the layers of `modeling.lean`, which keep only their inputs for the backward pass."""

from collections.abc import Callable

from shardwise.cost.replay.autograd.tape import FP32, InputGradients, Node, Tensor
from shardwise.cost.replay.config import Replay


def lean_norm(run: Replay, x: Tensor, weight: Tensor | None, forward: Callable[[], Tensor]) -> Tensor:
    with run.no_grad():
        out = forward()
    count, itemsize, needs_input = x.count, x.itemsize, x.node is not None
    trained = weight.count if weight and weight.node else 0

    def backward(gradient: Tensor) -> InputGradients:
        normed, work = run.map(Tensor(None, count, itemsize), itemsize=FP32), run.map(gradient, itemsize=FP32)
        run.launch((19 if needs_input else 6) * work.size_bytes, 15, in_place=True)
        of_weight = run.new(trained, FP32) if trained else None
        del normed
        return (work if itemsize == FP32 else run.map(work, itemsize=itemsize)) if needs_input else None, of_weight

    return run.record(out, (x, weight), backward, (x,))


def linear_input(
    run: Replay, x: Tensor, up: Tensor | None, factor: Tensor | None = None, width: int = 1
) -> tuple[Tensor, Tensor | None]:
    """Replay a linear layer's input, which is `x` or its gate on `up`, and its product with an adapter's `factor`."""
    count, itemsize, is_gated = x.count, x.itemsize, up is not None
    rows, rank = count // width, factor.count // width if factor else 0
    drops = bool(factor and run.config.lora and run.config.lora.dropout)
    like = Tensor(None, count, itemsize)
    inputs = run.map(like) if is_gated else x.view(count=count)
    if is_gated:
        run.launch(3 * like.size_bytes, in_place=True)
    kept, low = run.map(like, itemsize=1) if drops else None, None
    if factor:
        dropped = run.map(like) if drops else None
        low = run.new(rows * rank, itemsize)
        run.multiply((1, rows, rank, width), itemsize)
        del dropped
    arrived: dict[bool, Tensor] = {}  # the gradients of the input, under True, and of the product

    def backward(_: Tensor) -> InputGradients:
        of_inputs, of_factor = arrived.pop(True, None), None
        activated = run.map(like) if is_gated else None
        if rank:
            remade = [run.map(like, like) for needed in (is_gated, drops) if needed][-1:]
            of_factor = run.new(rank * width, itemsize)
            run.multiply((1, rank, width, rows), itemsize)
            remade.clear()
        if rank and of_inputs:
            run.multiply((1, rows, width, rank), itemsize, in_place=True)
            remade = [run.map(like) for _ in range(2 if drops else 0)]
            remade.clear()
        if is_gated and of_inputs:
            run.launch(6 * like.size_bytes, 2, in_place=True)
            of_inputs = run.map(of_inputs, like)
        arrived.clear()
        return of_inputs and of_inputs.view(), activated and activated.view(), of_factor

    hub = run.record(Tensor(None, 0, 0), (x, up, factor), backward, (x, up, factor, kept)).node
    for is_input, out in ((True, inputs if run.tracks(x, up) else None), (False, low)):
        if hub and out:
            out.node = _feeding(hub, out, arrived, is_input)
            run.nodes.append(out.node)
    return inputs, low


def _feeding(hub: Node, out: Tensor, arrived: dict[bool, Tensor], key: bool) -> Node:
    """Make the node of one of an operation's outputs, which leaves its gradient for that operation."""

    def wait(gradient: Tensor) -> InputGradients:
        arrived[key], hub.gradient = gradient, Tensor(None, 0, 0)
        return ()

    return Node(out.count, out.itemsize, wait, ())


def add_product(run: Replay, out: Tensor, low: Tensor, factor: Tensor, outputs: int) -> Tensor:
    """Replay `out.addmm_(low, factor.T)`."""
    saved_at, itemsize = run.allocator.bookmark(), out.itemsize
    rows, rank = out.count // outputs, factor.count // outputs
    run.multiply((1, rows, outputs, rank), itemsize, in_place=True)

    def backward(gradient: Tensor) -> InputGradients:
        run.multiply((1, rows, rank, outputs), itemsize)
        run.multiply((1, outputs, rank, rows), itemsize)
        return gradient, run.map(run.new(rows * rank, itemsize)), run.map(run.new(outputs * rank, itemsize))

    total = run.record(out.view(count=out.count), (out, low, factor), backward, (low, factor))
    if run.recording:
        run.last_save = saved_at
    return total
