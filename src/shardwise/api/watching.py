"""Follows one run of a Trainer: predicts at its first micro-batch, and measures its first steps."""

from typing import Any

import torch
import torch.distributed as dist

from shardwise.api.answers import estimate_of
from shardwise.api.job_files import job_request
from shardwise.console import say, warn
from shardwise.hardware.catalogue import match_driver_name
from shardwise.job_files.files import live_job
from shardwise.measuring.live_model import launcher_arguments, longest_sample, read_live_model
from shardwise.measuring.watch import BatchShape, StepWatch
from shardwise.meter.machine import describe_machine
from shardwise.regression.subject import Subject, subject_of
from shardwise.report import terminal
from shardwise.report.phrases import verdict
from shardwise.search.estimator import Estimator
from shardwise.search.request import Request
from shardwise.spec.errors import InputError
from shardwise.spec.measurement import Measurement
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.plan import plan_of
from shardwise.spec.prediction import Prediction
from shardwise.spec.settings import Hardware, Settings

_WHOLE_CARD = 0.98  # of a catalogue's card: the driver keeps a little, and a MIG slice has much less


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first_rank() -> bool:
    """Ask torch, since under DeepSpeed on CPUs the Trainer takes each rank for the only one."""
    return not _is_distributed() or dist.get_rank() == 0


class WatchedRun:
    def __init__(self, args: Any, model: Any, optimizer: Any, loader: Any) -> None:
        self.args, self.model, self.dataset = args, model, getattr(loader, "dataset", None)
        self.ranks = dist.get_world_size() if _is_distributed() else 1
        self.watch = StepWatch(args.device, (model, optimizer))

    def announce(self, first: BatchShape, on: Hardware | None) -> Prediction | None:
        """Predict the longest micro-batch that is to come, and say how that fits."""
        rows, limit = self.args.per_device_train_batch_size, getattr(self.args, "max_length", None)
        longest = longest_sample(self.dataset)
        length = min(longest, limit) if longest and limit else longest or limit
        # A collator may pad to more, and one that is padding-free gives all samples as one row.
        seen = first.length if first.rows > 1 or rows == 1 else -(-first.length // rows)
        try:
            prediction = self._advised(max(length or 0, seen), on or self._hardware())
        except InputError as error:
            warn(f"shardwise predicts nothing, and only measures: {error.message}")
            return None
        if not length:
            text = "The length is the first micro-batch's, as the dataset cannot be read ahead; longer ones need more"
            prediction = prediction.noted(assumption("first-length", text))
        say(f"\nshardwise, for micro-batches of {rows:,} × {prediction.workload.seq:,} tokens:")
        if prediction.fits and not prediction.tight:
            say(verdict(prediction))
        else:
            warn(f"this training {'may' if prediction.fits else 'is predicted to'} run out of memory")
            terminal.show(prediction, stderr=True)
        for text in prediction.warnings:
            warn(text)
        return prediction

    def measurement(self) -> Measurement:
        """Return the steps so far, beside a prediction for the micro-batches that they had."""
        largest, args = max(self.watch.metered, key=lambda batch: batch.tokens), self.args
        prediction = self._predicted(largest)
        subject: Subject = {"model": type(self.model).__name__, "batch": largest.rows, "seq": largest.length}
        if prediction:
            plan = plan_of(prediction)
            subject = subject_of(plan) | {"model": f"{plan.model.model_type} {plan.model.fingerprint}"}
        notes = list(self.watch.notes())
        if self.ranks > 1:
            notes.append("The peak is the first rank's. DistributedDataParallel's buckets are predicted as allowance.")
        return Measurement(
            command="trainer",
            subject=subject,
            runs=(self.watch.run(self.ranks),),
            prediction=prediction,
            machine=describe_machine([args.device]),
            notes=tuple(notes),
        )

    def _request(self, known: Settings, hardware: Hardware) -> tuple[Request, tuple[Note, ...]]:
        """Return the request of the arguments as they are run, under what is `known`, and notes on the model."""
        args = self.args
        of_trl = [each.__name__ for each in type(args).__mro__ if each.__module__.startswith("trl.")]
        if of_trl and "SFTConfig" not in of_trl:
            raise InputError(f"of TRL's trainers only SFTTrainer is described, and this has a {of_trl[0]}")
        live, arguments = read_live_model(self.model), args.to_dict() | launcher_arguments()
        if "activation_checkpointing" in arguments:  # the older names only repeat it
            arguments = {key: value for key, value in arguments.items() if not key.startswith("gradient_checkpointing")}
        if live.is_checkpointed:  # a script or peft can switch it on in the model
            arguments |= dict.fromkeys({"gradient_checkpointing", "activation_checkpointing"} & arguments.keys(), True)
        if live.is_checkpointed and getattr(args, "activation_offloading", False):
            arguments |= {f"{kind}_checkpointing_kwargs": {"offload": True} for kind in ("gradient", "activation")}
        loss = None if args.label_smoothing_factor else live.settings.loss  # smoothing takes all logits
        flags = live.settings.replace(**known.given(), loss=loss)
        return job_request(live_job(arguments, live.weights), live.model, flags, hardware), live.notes

    def _advised(self, length: int, hardware: Hardware) -> Prediction:
        """Predict, with fixes that are edits of the arguments."""
        request, notes = self._request(Settings(seq=length), hardware)
        prediction = estimate_of(request).noted(*notes)
        if self.args.n_gpu > 1:
            text = "one process drives several GPUs, so the first needs more than is predicted; start it with torchrun"
            return prediction.noted(warning("data-parallel", text))
        return prediction

    def _predicted(self, batch: BatchShape) -> Prediction | None:
        try:
            request, notes = self._request(Settings(seq=batch.length, batch=batch.rows), self._hardware())
            return Estimator().predict(request).noted(*notes)
        except InputError:  # `announce` has said why
            return None

    def _hardware(self) -> Hardware:
        """List this rank's device for every rank. Detection would take the memory of this very run as taken."""
        device, ranks = self.args.device, self.ranks
        if device.type == "cpu":
            return Hardware(on=f"{ranks}xcpu")
        if device.type != "cuda":
            raise InputError(f"training on a {device.type} device is not described")
        found = torch.cuda.get_device_properties(device)
        card = match_driver_name(found.name)
        is_whole = card and found.total_memory >= _WHOLE_CARD * card.capacity_bytes(None)
        return Hardware(on=f"{ranks}x{card.id if card else 'gpu'}" + ("" if is_whole else f":{found.total_memory}B"))
