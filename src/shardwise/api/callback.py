"""Defines the callback for transformers' Trainer. Without torch it still imports, and using it says what to install."""

import contextlib
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from shardwise.api.requests import hardware_of
from shardwise.console import say, warn
from shardwise.hardware.cluster import resolve_cluster
from shardwise.spec.documents import to_json
from shardwise.spec.errors import require_extra
from shardwise.spec.files import PathLike
from shardwise.spec.measurement import Measurement
from shardwise.spec.outputs import MEASUREMENT, check_output, write_output
from shardwise.spec.prediction import Prediction
from shardwise.spec.settings import Hardware
from shardwise.spec.units import parse_count

if TYPE_CHECKING:
    from shardwise.api.watching import WatchedRun

if not TYPE_CHECKING and find_spec("torch") and find_spec("transformers"):
    from transformers import TrainerCallback
else:
    TrainerCallback = object


class ShardwiseCallback(TrainerCallback):
    """This callback predicts a Trainer's memory before its first pass, and then shows measured beside predicted.

    It times `steps` steps after two of warm-up, and then does nothing more. `save` names a file for the measurement,
    which `gate` reads. `on` makes the first prediction for other devices, such as those that a trial is meant for.
    Only the first rank acts. An error in the callback becomes a warning, and the training goes on without it.
    """

    def __init__(self, *, steps: int = 5, save: PathLike | None = None, on: str | Hardware | None = None) -> None:
        require_extra("run", "ShardwiseCallback")
        self.steps, self.save = parse_count(steps, "steps"), save
        self.on = None if on is None else hardware_of(on)
        if self.on:
            resolve_cluster(self.on, "train")
        if save is not None:
            check_output(save, MEASUREMENT)
        self.prediction: Prediction | None = None
        self.measurement: Measurement | None = None
        self._run: WatchedRun | None = None
        self._hook: Any = None
        self._has_announced = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        with self._harmless():
            self._stop()
            self.prediction, self.measurement, self._has_announced = None, None, False
            import torch

            from shardwise.api.watching import WatchedRun, is_first_rank

            if not is_first_rank():
                return
            model = parts["model"]
            self._run = WatchedRun(args, model, parts.get("optimizer"), parts.get("train_dataloader"))
            hook = torch.compiler.disable(_Hook(self).__call__) if args.torch_compile else _Hook(self)
            self._hook = model.register_forward_pre_hook(hook, with_kwargs=True)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._run:
            with self._harmless():
                self._run.watch.begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._run:
            with self._harmless():
                self._run.watch.end()
                if len(self._run.watch.samples_seconds) >= self.steps:
                    self._finish(self._run)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._run:
            with self._harmless():
                self._finish(self._run)

    def _saw(self, module: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        if not (self._run and module.training):
            return
        with self._harmless():
            from shardwise.measuring.watch import BatchShape

            inputs = (named.get("input_ids"), named.get("inputs_embeds"), *positional[:1])
            if (tokens := next((each for each in inputs if getattr(each, "ndim", 0) >= 2), None)) is None:
                return
            self._run.watch.saw(batch := BatchShape(*tokens.shape[:2]))
            if not self._has_announced:
                self._has_announced = True
                self.prediction = self._run.announce(batch, self.on)

    def _finish(self, run: "WatchedRun") -> None:
        from shardwise.report import terminal

        self._stop()
        if not (run.watch.samples_seconds and run.watch.metered):
            why = "the model was given no input_ids" if run.watch.samples_seconds else "that takes three steps or more"
            warn(f"shardwise measured nothing: {why}")
            return
        self.measurement = run.measurement()
        say("\nshardwise:")
        terminal.show(self.measurement, stderr=True)
        if self.save is not None:
            write_output(self.save, MEASUREMENT, to_json(self.measurement) + "\n")
            say(f"Saved the measurement to {self.save}")

    def _stop(self) -> None:
        run, hook, self._run, self._hook = self._run, self._hook, None, None
        if hook:
            hook.remove()
        if run:
            run.watch.close()

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Exception):
                self._stop()
            with contextlib.suppress(Exception):
                warn(f"shardwise stops watching, and the training goes on: {type(error).__name__}: {error}")


class _Hook:
    """This hook tells the callback of each pass. In a copy or a pickle of the model, it does nothing."""

    def __init__(self, callback: ShardwiseCallback | None = None) -> None:
        self.callback = callback

    def __call__(self, module: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        if self.callback:
            self.callback._saw(module, positional, named)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()
