"""Simulates torch's operations: what each allocates, saves for backward, and allocates there.

Backward rules follow torch's `derivatives.yaml`, and casts follow its autocast lists, as of torch 2.13.
"""

from collections.abc import Sequence

from shardwise.cost.replay.autograd.allocator import TEMPORARIES
from shardwise.cost.replay.autograd.tape import (
    BY_HEAD,
    BY_TOKEN,
    FP32,
    INDEX_BYTES,
    STRIDED,
    InputGradients,
    Node,
    Tape,
    Tensor,
)
from shardwise.cost.segments import Kernel, KernelAxis, KernelKind

Dims = tuple[int, int, int, int]  # products, m, n, k


class Ops(Tape):
    def __init__(self, *, cuda: bool, recording: bool, autocast: bool) -> None:
        super().__init__(cuda=cuda, recording=recording)
        self.autocast = autocast
        self.cached_casts: list[Tensor] | None = []  # autocast keeps its copies of trained weights until it exits
        self.lent: list[Tensor] | None = []  # what blocks leave for later ones, until the last has run
        self.shared = Node(0, 0, None, ())  # what it saves is freed after all the blocks' backward passes
        self.picks: Tensor | None = None  # what the last indexer left for the next block

    def cast(self, x: Tensor, itemsize: int) -> Tensor:
        if x.itemsize == itemsize:
            return x
        source = x.itemsize
        return self.record(
            self.map(x, itemsize=itemsize), (x,), lambda gradient: (self.map(gradient, itemsize=source),)
        )

    def autocast_down(self, x: Tensor) -> Tensor:
        """Cast an operand of a matrix product to 16 bits, if autocast is on."""
        return self.cast(x, 2) if self.autocast else x

    def autocast_weight(self, weight: Tensor, *, cached: bool = True) -> Tensor:
        if not self.autocast or weight.itemsize == 2:
            return weight
        part, self.allocator.part = self.allocator.part, TEMPORARIES
        copy = self.cast(weight, 2)
        self.allocator.part = part
        if cached and weight.node and self.cached_casts is not None:
            self.cached_casts.append(copy)
        return copy

    def autocast_fp32(self, x: Tensor) -> Tensor:
        """Cast an operand of an operation that CUDA's autocast runs in fp32, and the CPU's leaves alone."""
        return self.cast(x, FP32) if self.autocast and self.cuda else x

    def copy(self, x: Tensor, order: int = BY_TOKEN) -> Tensor:
        out = self.map(x)
        out.order = order
        return self.record(out, (x,), lambda gradient: (gradient,))

    def shift(self, x: Tensor) -> Tensor:
        """Add a number."""
        return self.record(self.map(x), (x,), lambda gradient: (gradient,))

    def scale(self, x: Tensor) -> Tensor:
        """Multiply by a number."""
        return self.record(self.map(x), (x,), lambda gradient: (self.map(gradient),))

    def unary(self, x: Tensor, *, saves_output: bool = False, temporaries: int = 0) -> Tensor:
        """Replay an elementwise function, with one kernel forward and one backward.

        `temporaries` more tensors are alive beside the gradient, where its formula is long-hand.
        """

        def backward(gradient: Tensor) -> InputGradients:
            held = [self.map(gradient) for _ in range(temporaries)]
            return (self.map(gradient, gradient, *held[-1:]),)

        out = self.map(x)
        return self.record(out, (x,), backward, (out if saves_output else x,))

    def power(self, x: Tensor) -> Tensor:
        return self.unary(self.autocast_fp32(x), temporaries=2)

    def _binary(self, a: Tensor, b: Tensor) -> Tensor:
        if a.count < b.count:
            a, b = b, a
        if a.itemsize == b.itemsize:
            return self.map(a, b)
        # The CPU casts the narrower operand first; CUDA casts inside the kernel.
        widened = None if self.cuda else self.scratch((a if a.itemsize < b.itemsize else b).count * FP32)
        out = self.map(a, b, itemsize=max(a.itemsize, b.itemsize))
        del widened
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.record(self._binary(a, b), (a, b), lambda gradient: (gradient, gradient))

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        saved_at, out = self.allocator.bookmark(), self._binary(a, b)
        if not self.tracks(a, b):
            return out
        # The other factor, where a gradient is needed: sizes only, so as not to keep it alive.
        by_a = Tensor(None, b.count, b.itemsize) if a.node else None
        by_b = Tensor(None, a.count, a.itemsize) if b.node else None

        def backward(gradient: Tensor) -> InputGradients:
            of_b = self._binary(gradient, by_b) if by_b else None
            return self._binary(gradient, by_a) if by_a else None, of_b

        self.record(out, (a, b), backward, (b if a.node else None, a if b.node else None))
        self.last_save = saved_at
        return out

    def subtract(self, a: Tensor, b: Tensor) -> Tensor:
        negates = b.node is not None
        return self.record(
            self._binary(a, b), (a, b), lambda gradient: (gradient, self.map(gradient) if negates else None)
        )

    def exp(self, x: Tensor) -> Tensor:
        return self.unary(x, saves_output=True)

    def pad(self, x: Tensor, count: int) -> Tensor:
        """Pad with zeros. Like its gradient, that is a copy even where nothing is added."""
        inner = x.count
        out = self.map(Tensor(None, count, x.itemsize))
        return self.record(out, (x,), lambda gradient: (self.map(gradient.view(count=inner)),))

    def reduce(self, x: Tensor, count: int, *, mean: bool = False) -> Tensor:
        """Replay a sum or a mean. A sum's gradient is only a view."""
        full = x.count
        self.launch(x.size_bytes)

        def backward(gradient: Tensor) -> InputGradients:
            return (self.map(gradient.view(count=full)) if mean else gradient.view(count=full),)

        return self.record(self.new(count, x.itemsize), (x,), backward)

    def expand(self, x: Tensor, count: int) -> Tensor:
        return self.record(x.view(STRIDED, count), (x,), lambda gradient: (gradient,))

    def slice(self, x: Tensor, count: int) -> Tensor:
        """Take a view, whose gradient is written into zeros of the whole size."""
        full = x.count

        def backward(gradient: Tensor) -> InputGradients:
            self.launch(full * gradient.itemsize + 2 * gradient.size_bytes, 2)
            return (self.new(full, gradient.itemsize, BY_HEAD),)

        return self.record(x.view(BY_HEAD if x.order == BY_HEAD else STRIDED, count), (x,), backward)

    def split(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Split `x` into views, whose gradients are joined in one go."""
        pieces = [x.view(STRIDED, count) for count in counts]
        if self.tracks(x):
            full, itemsize = x.count, x.itemsize
            waiting: list[Tensor] = []

            def join(_: Tensor) -> InputGradients:
                joined = self.map(Tensor(None, full, itemsize))
                waiting.clear()
                return (joined,)

            def wait(gradient: Tensor) -> InputGradients:
                waiting.append(gradient)
                if hub.node:
                    hub.node.gradient = Tensor(None, 0, 0)
                return ()

            hub = self.record(Tensor(None, full, itemsize), (x,), join)
            for piece in pieces:
                piece.node = Node(piece.count, itemsize, wait, ())
                self.nodes.append(piece.node)
        return pieces

    def cat(self, pieces: Sequence[Tensor], order: int = BY_HEAD) -> Tensor:
        counts, itemsize = [piece.count for piece in pieces], max(piece.itemsize for piece in pieces)
        widened = [self.map(piece, itemsize=itemsize) for piece in pieces if piece.itemsize < itemsize]
        out = self.map(Tensor(None, sum(counts), itemsize))
        out.order = order
        del widened
        return self.record(out, pieces, lambda gradient: [gradient.view(count=count) for count in counts])

    def gather(self, x: Tensor, count: int, index: Tensor | None = None) -> Tensor:
        """Select rows by index, as an embedding does."""
        full = x.count

        def backward(gradient: Tensor) -> InputGradients:
            self.launch(full * gradient.itemsize + 2 * gradient.size_bytes, 2)
            return (self.new(full, gradient.itemsize),)

        return self.record(self.map(Tensor(None, count, x.itemsize)), (x,), backward, (index,))

    def indices(self, count: int) -> Tensor:
        return self.map(Tensor(None, count, INDEX_BYTES))

    def dropout(self, x: Tensor, rate: float, *, fused: bool = False) -> Tensor:
        if rate == 0:
            return x
        if not (self.cuda or fused):
            return self.mul(x, self.map(x))  # the CPU multiplies by noise of the same type
        mask = self.new(x.count, 1)
        return self.record(self.map(x, mask), (x,), lambda gradient: (self.map(gradient),), (mask,))

    def softmax(self, x: Tensor, *, fp32: bool = False) -> Tensor:
        return self.unary(self.cast(x, FP32) if fp32 else self.autocast_fp32(x), saves_output=True)

    def multiply(self, dims: Dims, itemsize: int, flops: int = 0, launches: int = 1, *, in_place: bool = False) -> None:
        """Record the kernel of a matrix product. `flops` is the exact total, where `dims` are rounded up."""
        products, m, n, k = dims
        moved = launches * products * (m * k + k * n + m * n) * itemsize
        flops = flops or 2 * products * m * n * k
        self.allocator.kernels.append(Kernel("matmul", moved, flops, dims, itemsize, launches, in_place))

    def product(
        self,
        a: Tensor,
        b: Tensor,
        dims: Dims,
        bias: Tensor | None = None,
        count: int | None = None,
        *,
        fp8: bool = False,
    ) -> Tensor:
        """Replay `a @ b + bias` on operands that need no cast or copy.

        `count` is the number of elements in the output, where `dims` are rounded. With `fp8`, it has `b`'s type.
        """
        products, m, n, k = dims
        itemsize = b.itemsize if fp8 else a.itemsize
        saved_at = self.allocator.bookmark()
        made = products * m * n if count is None else count
        flops, operand_itemsize = 2 * made * k, 1 if fp8 else itemsize

        def multiplied() -> Tensor:
            self.multiply(dims, operand_itemsize, flops)
            return self.new(made, itemsize, BY_HEAD if products > 1 else BY_TOKEN)

        out = self.once(multiplied, every_other=True) if products == 1 else multiplied()
        if not self.tracks(a, b, bias):
            return out
        of_a, of_b, order = a.node and a.count, b.node and b.count, out.order

        def backward(gradient: Tensor) -> InputGradients:
            found: list[Tensor | None] = [None, None, gradient]
            for index, size, sides in ((1, of_b, (products, k, n, m)), (0, of_a, (products, m, k, n))):
                if size:
                    found[index] = self.new(size, itemsize, order).view()
                    self.multiply(sides, operand_itemsize, flops)
            return found

        self.record(out, (a, b, bias), backward, (b if a.node else None, a if b.node else None))
        self.last_save = saved_at  # operands are saved before the product runs
        return out

    def communicate(self, kind: KernelKind, size_bytes: int, axis: KernelAxis = "tp", launches: int = 1) -> None:
        self.allocator.kernels.append(Kernel(kind, size_bytes, launches=launches, axis=axis))

    def exchange(self, x: Tensor, axis: KernelAxis, count: int = 0) -> Tensor:
        """Replay an all-to-all, and the one of its gradient. `count` is for where padding or repeats are sent too."""
        count, itemsize, own = count or x.count, x.itemsize, x.count

        def swapped(count: int) -> Tensor:
            self.communicate("all_to_all", count * itemsize, axis)
            return self.new(count, itemsize)

        return self.record(self.once(lambda: swapped(count)), (x,), lambda _: (swapped(own),))
