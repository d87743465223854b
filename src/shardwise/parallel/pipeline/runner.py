"""Runs a rank's stages through a schedule, with point-to-point messages between neighbours.

torch's own pipeline keeps a receive buffer for every micro-batch of a step and fixes all shapes at the first step. This
one holds only what is in flight, and takes micro-batches of any size.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.parallel.mesh import Mesh
from shardwise.parallel.pipeline.stage import MicroBatch, Stage, TensorMeta
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout
from shardwise.spec.schedule import Action, Pipeline, consumer, timeline

Instruction = tuple[Literal["run", "send", "receive"], Action]


@lru_cache(maxsize=16)
def program(pipeline: Pipeline, rank: int, training: bool) -> list[Instruction]:
    """List one rank's instructions. A message is named by the action that takes it.

    All ranks post their messages in one common order, so none can deadlock, even where a send blocks the messages
    behind it until it is received, as under NCCL.
    """
    timed: list[tuple[int, bool, Instruction]] = []
    for start, end, action in timeline(pipeline, training=training):
        taker = consumer(pipeline, action)
        if action.stage % pipeline.pp == rank:
            timed.append((start, True, ("run", action)))
            if taker:
                timed.append((end, False, ("send", taker)))
        elif taker and taker.stage % pipeline.pp == rank:
            timed.append((end, False, ("receive", taker)))
    return [instruction for *_, instruction in sorted(timed, key=lambda item: (item[0], item[1], item[2][1]))]


class PipelineRunner:
    def __init__(self, stages: dict[int, Stage], layout: Layout, mesh: Mesh) -> None:
        self.stages = stages
        self.layout = layout
        self.mesh = mesh
        self.announced: dict[tuple[Any, ...], TensorMeta] = {}  # by stage, mode and the shape of the micro-batch

    def run(self, micro_batches: list[MicroBatch], before: Callable[[Action], None]) -> Tensor:
        """Run the schedule, forward only if gradients are off. Return the summed loss, or 0 off the last stage."""
        layout = self.layout
        pipeline = Pipeline(layout.schedule, layout.pp, layout.virtual_stages, len(micro_batches))
        step = _ScheduleRun(self, pipeline, micro_batches)
        for operation, action in program(pipeline, self.mesh.pp.index, torch.is_grad_enabled()):
            if operation == "send":
                step.send(action)
            elif operation == "receive":
                step.receive(action)
            else:
                before(action)
                (step.forward if action.kind == "forward" else step.backward)(action)
        step.settle_sends()
        return step.loss


class _ScheduleRun:
    def __init__(self, runner: PipelineRunner, pipeline: Pipeline, micro_batches: list[MicroBatch]) -> None:
        self._runner = runner
        self._pipeline = pipeline
        self._micro_batches = micro_batches
        self._axis = runner.mesh.pp
        self._device = runner.mesh.device
        self._in_flight: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}  # input and output
        self._arriving: dict[Action, tuple[Tensor, Any]] = {}
        self._leaving: dict[Action, tuple[Tensor, Any]] = {}
        self._outgoing: Tensor | None = None
        self.loss = torch.zeros((), device=self._device)

    def forward(self, action: Action) -> None:
        training = torch.is_grad_enabled()
        received = self._take(action)
        if received is not None and training and received.is_floating_point():
            received.requires_grad_()
        output = self._runner.stages[action.stage](received, self._micro_batches[action.micro_batch])
        if action.stage == self._pipeline.stages - 1:
            self.loss += output.detach()
        else:
            self._outgoing = output.detach()
        if training:
            self._in_flight[action.stage, action.micro_batch] = received, output

    def backward(self, action: Action) -> None:
        received, output = self._in_flight.pop((action.stage, action.micro_batch))
        gradient = self._take(action)
        self._settle(Action("forward", action.stage + 1, action.micro_batch))
        if output.requires_grad:
            torch.autograd.backward(output, gradient)
        if received is not None:
            self._outgoing = torch.zeros_like(received) if received.grad is None else received.grad

    def send(self, taker: Action) -> None:
        assert self._outgoing is not None
        tensor, self._outgoing = self._outgoing.contiguous(), None
        peer = taker.stage % self._axis.size
        if taker.kind == "forward":
            self._announce(taker, (tuple(tensor.shape), tensor.dtype), peer)
        # An activation is held for its backward pass anyway. Of anything else, only the latest is kept waiting.
        if taker.kind == "backward" or not torch.is_grad_enabled():
            for earlier in [action for action in self._leaving if action.kind == taker.kind]:
                self._settle(earlier)
        self._leaving[taker] = tensor, dist.isend(tensor, group=self._axis.group, group_dst=peer)

    def receive(self, action: Action) -> None:
        peer = (action.stage + (-1 if action.kind == "forward" else 1)) % self._axis.size
        if action.kind == "forward":
            shape, dtype = self._expected(action, peer)
        else:
            _, output = self._in_flight[action.stage, action.micro_batch]
            shape, dtype = tuple(output.shape), output.dtype
        buffer = torch.empty(shape, dtype=dtype, device=self._device)
        self._arriving[action] = buffer, dist.irecv(buffer, group=self._axis.group, group_src=peer)

    def settle_sends(self) -> None:
        for action in list(self._leaving):
            self._settle(action)

    def _settle(self, taker: Action) -> None:
        _wait(self._leaving.pop(taker, None))

    def _take(self, action: Action) -> Tensor | None:
        return _wait(self._arriving.pop(action, None))

    def _key(self, taker: Action) -> tuple[Any, ...]:
        return taker.stage, torch.is_grad_enabled(), self._micro_batches[taker.micro_batch].inputs.shape

    def _announce(self, taker: Action, meta: TensorMeta, peer: int) -> None:
        if self._runner.stages[taker.stage - 1].input_meta(self._micro_batches[taker.micro_batch]) is not None:
            return
        key, announced = self._key(taker), self._runner.announced
        if key not in announced:
            announced[key] = meta
            dist.send_object_list([meta], group=self._axis.group, group_dst=peer, device=self._device)
        if announced[key] != meta:
            raise InputError(
                f"stage {taker.stage - 1} gave {announced[key]} and then {meta} for inputs of the same shape",
                "cut the model where shapes do not depend on the data",
            )

    def _expected(self, action: Action, peer: int) -> TensorMeta:
        if meta := self._runner.stages[action.stage].input_meta(self._micro_batches[action.micro_batch]):
            return meta
        key, announced = self._key(action), self._runner.announced
        if key not in announced:
            box: list[Any] = [None]
            dist.recv_object_list(box, group=self._axis.group, group_src=peer, device=self._device)
            announced[key] = box[0]
        return announced[key]


def _wait(message: tuple[Tensor, Any] | None) -> Tensor | None:
    if message is None:
        return None
    tensor, work = message
    work.wait()
    return tensor
