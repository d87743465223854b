"""Defines stand-in tensors, and a backward pass over them that allocates and frees as torch's autograd does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shardwise.cost.replay.autograd.allocator import ACTIVATIONS, TEMPORARIES, SimulatedAllocator, Storage
from shardwise.cost.segments import Kernel

# How a tensor lies in memory, which decides whether a reshape must copy it.
BY_TOKEN, BY_HEAD, STRIDED = range(3)
FP32, INDEX_BYTES = 4, 8
CUDA_BLOCK_BYTES = 512  # kMinBlockSize of torch's caching allocator
CPU_RANDOM_STATE_BYTES = 5056  # what `checkpoint` keeps of the generator


class Tensor:
    __slots__ = ("count", "is_view", "itemsize", "node", "order", "storage")

    def __init__(self, storage: Storage | None, count: int, itemsize: int, order: int = BY_TOKEN) -> None:
        self.storage, self.count, self.itemsize, self.order = storage, count, itemsize, order
        self.node: Node | None = None  # where its gradient goes
        self.is_view = False

    @property
    def size_bytes(self) -> int:
        return self.count * self.itemsize

    def view(self, order: int | None = None, count: int | None = None) -> "Tensor":
        """Return a view with other strides over the same memory. With a `count`, the caller handles its gradient."""
        made = Tensor(self.storage, self.count if count is None else count, self.itemsize, self.order)
        if order is not None:
            made.order = order
        made.node, made.is_view = self.node if count is None else None, True
        return made


InputGradients = Sequence[Tensor | None]
Backward = Callable[[Tensor], InputGradients]


class Node:
    """A node is one recorded operation. Without a `backward`, it is a leaf whose gradient is stored."""

    __slots__ = ("backward", "count", "gradient", "inputs", "itemsize", "recomputed", "saved", "uses")

    def __init__(self, count: int, itemsize: int, backward: Backward | None, inputs: Sequence["Node | None"]) -> None:
        self.count, self.itemsize, self.backward, self.inputs = count, itemsize, backward, inputs
        self.saved: Sequence[Any] = ()
        self.gradient: Tensor | None = None
        self.recomputed = False
        self.uses = 0  # of a leaf: how many gradients are still to come


class _Selection:
    """This is what a selective checkpoint keeps of its forward pass, in order."""

    def __init__(self) -> None:
        self.outputs: list[Tensor] = []
        self.is_recomputing = False
        self.products = 0


class Tape:
    def __init__(self, *, cuda: bool, recording: bool) -> None:
        self.cuda = cuda
        self.allocator = SimulatedAllocator(CUDA_BLOCK_BYTES if cuda else 1)
        self.recording = recording
        self.nodes: list[Node] = []
        self.fp32_gradients = False  # each gradient is added to an fp32 one, and freed
        self.last_save = self.allocator.bookmark()  # when a tensor was last saved for backward
        self.stops_early = True  # a recomputation does, once it has all that was saved
        self._selection: _Selection | None = None

    def new(self, count: int, itemsize: int, order: int = BY_TOKEN, part: int | None = None) -> Tensor:
        allocator = self.allocator
        return Tensor(
            Storage(allocator, count * itemsize, allocator.part if part is None else part), count, itemsize, order
        )

    def scratch(self, size_bytes: int) -> Tensor:
        return self.new(size_bytes, 1, part=TEMPORARIES)

    def launch(self, moved_bytes: int, launches: int = 1, *, in_place: bool = False) -> None:
        """Record a kernel that is bound by memory traffic."""
        self.allocator.kernels.append(Kernel("memory", moved_bytes, 0, (), 2, launches, in_place))

    def map(self, like: Tensor, *others: Tensor, itemsize: int = 0) -> Tensor:
        """Launch one elementwise kernel and return its output, without recording it for backward."""
        out = self.new(like.count, itemsize or like.itemsize, BY_HEAD if like.order == BY_HEAD else BY_TOKEN)
        moved = like.count * (like.itemsize + out.itemsize)
        for other in others:
            moved += other.count * other.itemsize
        self.launch(moved)
        return out

    def tracks(self, *tensors: Tensor | None) -> bool:
        return self.recording and any(tensor is not None and tensor.node is not None for tensor in tensors)

    @contextmanager
    def no_grad(self, enabled: bool = True) -> Iterator[None]:
        recording, self.recording = self.recording, self.recording and not enabled
        try:
            yield
        finally:
            self.recording = recording

    def once(self, make: Callable[[], Tensor], *, every_other: bool = False) -> Tensor:
        """Make an output that a selective checkpoint keeps, and so does not make again. Of products, it keeps half."""
        if (selection := self._selection) is None:
            return make()
        selection.products += every_other
        if every_other and selection.products % 2 == 0:
            return make()
        if selection.is_recomputing:
            return selection.outputs.pop(0)
        out = make()
        selection.outputs.append(Tensor(out.storage, out.count, out.itemsize, out.order))
        return out

    def saved_for(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Return what is saved for backward by all the operations that led to `tensors`."""
        seen: dict[Node, None] = {}
        pending = [tensor.node for tensor in tensors]
        while pending:
            if (node := pending.pop()) and node not in seen:
                seen[node] = None
                pending += node.inputs
        return [storage for node in seen for storage in node.saved]

    def on_backward(self, action: Callable[[], object]) -> Node:
        """Have the backward pass call `action` when it comes by here."""

        def backward(_: Tensor) -> InputGradients:
            action()
            return ()

        node = Node(0, 0, backward, ())
        node.gradient = Tensor(None, 0, 0)
        self.nodes.append(node)
        return node

    def outside(self, count: int, itemsize: int, order: int = BY_TOKEN, *, tracked: bool = True) -> Tensor:
        """Stand in for a tensor that another segment holds. Its gradient is added to one held there, and freed."""
        made = Tensor(None, count, itemsize, order)
        if self.recording and tracked:
            made.node = Node(count, itemsize, lambda _: (), ())
            self.nodes.append(made.node)
        return made

    def record(
        self, out: Tensor, inputs: Sequence[Tensor | None], backward: Backward, saved: Sequence[Tensor | None] = ()
    ) -> Tensor:
        """Record an operation. `backward` must not close over tensors: only `saved` may keep them alive."""
        if not self.recording:
            return out
        nodes = [tensor.node if tensor else None for tensor in inputs]
        if not any(nodes):
            return out
        out.node = node = Node(out.count, out.itemsize, backward, nodes)
        for target in nodes:
            if target:
                target.uses += 1
        if saved:
            node.saved = storages = [tensor.storage for tensor in saved if tensor and tensor.storage]
            self.last_save = self.allocator.bookmark()
            for storage in storages:
                storage.saved = True
        self.nodes.append(node)
        return out

    def backward_to(self, length: int) -> None:
        """Run the recorded operations in reverse, until only `length` of them remain."""
        while len(self.nodes) > length:
            self._run(self.nodes.pop())

    def _run(self, node: Node) -> None:
        if node.gradient is None or node.backward is None:
            node.saved = ()
            return
        gradients = list(node.backward(node.gradient))
        if node.recomputed:  # a checkpoint hands over what was saved, so that goes before the gradients are cast
            node.saved = ()
        for index, target in enumerate(node.inputs):
            gradients[index] = self._conform(gradients[index], target)
        node.gradient, node.saved = None, ()
        for index, target in enumerate(node.inputs):
            if target:
                self._deliver(target, gradients, index)

    def _conform(self, gradient: Tensor | None, target: Node | None) -> Tensor | None:
        """Undo broadcasting and type promotion."""
        if gradient is None or target is None:
            return None
        if gradient.count != target.count:
            self.launch(gradient.size_bytes)
            gradient = self.new(target.count, gradient.itemsize, gradient.order)
        return gradient if gradient.itemsize == target.itemsize else self.map(gradient, itemsize=target.itemsize)

    def _deliver(self, target: Node, gradients: list[Tensor | None], index: int) -> None:
        gradient, gradients[index] = gradients[index], None
        target.uses -= 1
        if target.gradient is None:
            target.gradient = gradient
        elif gradient and target.gradient.is_view:  # autograd adds in place only into memory that it alone owns
            target.gradient = self.map(target.gradient, gradient)
        elif gradient:
            self.launch(3 * gradient.size_bytes)
        del gradient
        if target.backward is None and target.uses == 0 and target.gradient:
            self._store(target)

    def _store(self, leaf: Node) -> None:
        if self.fp32_gradients and leaf.itemsize != FP32:
            if not self.cuda:  # to add it to one that exists, the CPU first widens it
                self.scratch(leaf.count * FP32)
            self.allocator.store_gradient(leaf.count * FP32)
        elif leaf.gradient and leaf.gradient.storage:
            leaf.gradient.storage.hand_over()
            self.allocator.store_gradient(leaf.count * leaf.itemsize)
        leaf.gradient = None

    def checkpoint(
        self,
        function: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        held: Sequence[Tensor],
        early_bytes: int = 0,
        *,
        offload: bool = False,
        selective: bool = False,
    ) -> Tensor:
        """Replay activation checkpointing: keep only `inputs` and `held`, and run `function` again in backward.

        `early_bytes` of gradients are made by steps that need nothing saved, so before the recomputation starts.
        With `offload`, the inputs wait in RAM, and those of the next checkpoint come back while this one runs.
        """
        if not self.recording:
            return function(*inputs)
        state = None if self.cuda else self.new(CPU_RANDOM_STATE_BYTES, 1)
        selection = _Selection() if selective else None
        self.recording, self._selection = False, selection
        out = function(*inputs)
        self.recording, self._selection = True, None
        kept = [tensor.view() for tensor in inputs] if offload else list(inputs)
        for tensor in kept if offload else ():
            tensor.storage = None

        def recompute(gradient: Tensor) -> InputGradients:
            early = self.scratch(early_bytes)
            self.allocator.part = ACTIVATIONS
            for tensor in kept if offload else ():
                tensor.storage = self.new(tensor.count, tensor.itemsize).storage
                holder.saved = [*holder.saved, tensor.storage, self.new(tensor.count, tensor.itemsize).storage]
            self.last_save, first = self.allocator.bookmark(), len(self.nodes)
            if selection:
                self._selection, selection.is_recomputing, selection.products = selection, True, 0
            again = function(*kept)
            self._selection = None
            for node in self.nodes[first:]:
                node.recomputed = True
            self.allocator.part = TEMPORARIES
            if self.stops_early:
                self.allocator.rewind(self.last_save)
            del early
            if again.node:
                again.node.gradient = gradient
            kept.clear()
            return ()

        # Two nodes: the inputs stay alive until the recomputed operations, recorded between them, have run.
        holder, trigger = Node(0, 0, None, ()), Node(out.count, out.itemsize, recompute, ())
        holder.saved = storages = [tensor.storage for tensor in (*kept, *held, state) if tensor and tensor.storage]
        for storage in storages:
            storage.saved = True
        self.nodes += (holder, trigger)
        out.node = trigger
        return out
