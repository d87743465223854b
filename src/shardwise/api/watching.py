"""Follows one run of a Trainer: predicts at its first micro-batch, and measures its first steps."""

from typing import Any

import torch

from shardwise.api.answers import estimate_of
from shardwise.api.requests import make_request
from shardwise.console import say, warn
from shardwise.hardware.catalogue import match_driver_name
from shardwise.job_files.arguments import settings_of_arguments
from shardwise.measuring.live_model import launcher_arguments, longest_sample, read_live_model
from shardwise.measuring.watch import MicroBatch, StepWatch
from shardwise.meter.machine import describe_machine
from shardwise.regression.subject import Subject, subject_of
from shardwise.report import terminal
from shardwise.report.phrases import verdict
from shardwise.spec.errors import InputError
from shardwise.spec.measurement import Measurement
from shardwise.spec.notes import assumption, warning
from shardwise.spec.plan import plan_of
from shardwise.spec.prediction import Prediction
from shardwise.spec.settings import Hardware

_WHOLE_CARD = 0.98  # of a catalogue's card: the driver keeps a little, and a MIG slice has much less


class WatchedRun:
    def __init__(self, args: Any, model: Any, optimizer: Any, loader: Any) -> None:
        self.args, self.model, self.dataset = args, model, getattr(loader, "dataset", None)
        self.watch = StepWatch(args.device, (model, optimizer))
        self._is_described = True

    def announce(self, first: MicroBatch, on: Hardware | None) -> Prediction | None:
        """Predict the longest micro-batch that is to come, and say how that fits."""
        rows, limit = self.args.per_device_train_batch_size, getattr(self.args, "max_length", None)
        longest = longest_sample(self.dataset)
        length = min(longest, limit) if longest and limit else longest or limit
        # A collator may pad to more, and one that is padding-free gives all samples as one row.
        seen = first.length if first.rows > 1 or rows == 1 else -(-first.length // rows)
        try:
            prediction = self._predicted(MicroBatch(rows, max(length or 0, seen)), on or self._hardware())
        except InputError as error:
            self._is_described = False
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
        prediction = self._predicted(largest, self._hardware()) if self._is_described else None
        subject: Subject = {"model": type(self.model).__name__, "batch": largest.rows, "seq": largest.length}
        if prediction:
            plan = plan_of(prediction)
            subject = subject_of(plan) | {"model": f"{plan.model.model_type} {plan.model.fingerprint}"}
        notes = list(self.watch.notes())
        if args.world_size > 1:
            notes.append("The peak is the first rank's. DistributedDataParallel's buckets are predicted as allowance.")
        return Measurement(
            command="trainer",
            subject=subject,
            runs=(self.watch.run(args.world_size),),
            prediction=prediction,
            machine=describe_machine([args.device]),
            notes=tuple(notes),
        )

    def _predicted(self, batch: MicroBatch, hardware: Hardware) -> Prediction:
        args = self.args
        of_trl = [each.__name__ for each in type(args).__mro__ if each.__module__.startswith("trl.")]
        if of_trl and "SFTConfig" not in of_trl:
            raise InputError(f"of TRL's trainers only SFTTrainer is described, and this has a {of_trl[0]}")
        live = read_live_model(self.model)
        known = live.settings.replace(batch=batch.rows, seq=batch.length)
        arguments = args.to_dict() | launcher_arguments()
        settings, notes = settings_of_arguments(arguments, known, devices=args.world_size, weights=live.weights)
        if getattr(args, "activation_offloading", False) and settings.recompute == "full":
            settings = settings.replace(offload=(*(settings.offload or ()), "activations"))
        if args.n_gpu > 1:
            text = "one process drives several GPUs, so the first needs more than is predicted; start it with torchrun"
            notes += (warning("data-parallel", text),)
        request = make_request(live.model, settings, hardware, "train", searches=False)
        return estimate_of(request).noted(*notes, *live.notes)

    def _hardware(self) -> Hardware:
        """List this rank's device for every rank. Detection would take the memory of this very run as taken."""
        device, ranks = self.args.device, self.args.world_size
        if device.type == "cpu":
            return Hardware(on=f"{ranks}xcpu")
        if device.type != "cuda":
            raise InputError(f"training on a {device.type} device is not described")
        found = torch.cuda.get_device_properties(device)
        card = match_driver_name(found.name)
        is_whole = card and found.total_memory >= _WHOLE_CARD * card.capacity_bytes(None)
        return Hardware(on=f"{ranks}x{card.id if card else 'gpu'}" + ("" if is_whole else f":{found.total_memory}B"))
