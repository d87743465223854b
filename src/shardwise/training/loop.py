"""Runs each rank's loop: steps, validates, saves, and stops when asked to or when the loss is no longer finite."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.store.saved_step import SavedStep
from shardwise.checkpoint.store.saver import Saver, model_assets
from shardwise.engine.build import EngineConfig, build_engine
from shardwise.engine.engine import StepResult
from shardwise.engine.micro_batches import Batch
from shardwise.engine.ragged import Documents
from shardwise.launcher.launch import Rank
from shardwise.launcher.rank import from_all_ranks
from shardwise.meter.clock import now
from shardwise.meter.machine import describe_machine
from shardwise.meter.memory import MemoryMeter
from shardwise.parallel.param_shard import local_part
from shardwise.spec.commands.training import TrainConfig, Validation, perplexity
from shardwise.spec.engine import MIN_LOSS_SCALE
from shardwise.spec.errors import InputError, RunError
from shardwise.spec.measurement import Machine
from shardwise.spec.record import Record
from shardwise.training.data.samples import Corpus, Rows, Samples
from shardwise.training.data.shuffle import sample_at
from shardwise.training.events import Saving, Stepped, Stopping
from shardwise.training.throughput import RaggedFlops

# Ragged steps differ, so one with this many times the tokens of any that was metered is metered too.
METER_AGAIN = 1.25


class RankTask(Record, frozen=True, kw_only=True):
    """A rank task holds all that a rank needs to know to train."""

    setup: EngineConfig
    recipe: TrainConfig
    corpus: Corpus
    eval_corpus: Corpus | None
    out: Path
    assets: dict[str, bytes]  # files for every checkpoint
    base_model: str | None  # where the weights under LoRA adapters are
    resume_from: Path | None
    background_save: bool
    end_ids: tuple[int, ...] | None = None  # of documents in files of token ids; None unless documents are kept apart


class Outcome(Record, frozen=True, kw_only=True):
    """An outcome holds what one rank measured."""

    peak_bytes: int
    phases: dict[str, int]
    machine: Machine
    events: tuple[Stepped | Validation | Saving, ...]  # rank 0's alone
    checkpoint: Path | None


def run_rank(rank: Rank, task: RankTask) -> Outcome:
    _require_same_data(rank, task)
    return _Loop(rank, task).run()


def _require_same_data(rank: Rank, task: RankTask) -> None:
    """Raise unless all ranks hold the same tokens, since each machine reads its own copy of the data."""
    own = [corpus and corpus.digest for corpus in (task.corpus, task.eval_corpus)]
    digests = from_all_ranks(own) if rank.count > 1 else [own]
    if odd := [index for index, digest in enumerate(digests) if digest != digests[0]]:
        raise InputError(
            f"rank {odd[0]} read other tokens from the data than rank 0 did",
            "give every machine the same data files and the same tokenizer",
        )


class _Loop:
    def __init__(self, rank: Rank, task: RankTask) -> None:
        self.rank, self.task, self.recipe = rank, task, task.recipe
        self.batch_size = task.setup.layout.global_batch
        workload, shape = task.setup.workload, task.setup.model.shape
        self.samples = Samples(task.corpus, workload.seq, task.end_ids)
        self.eval_samples = task.eval_corpus and Samples(task.eval_corpus, workload.seq, task.end_ids)
        self.skips_padding = workload.facts.packs_sequences
        self.flops = RaggedFlops(shape, workload) if shape and self.skips_padding else None
        self.engine = build_engine(task.setup, rank.device)
        self.meter = MemoryMeter(rank.device, holding=self.engine)
        self.peak_bytes, self.metered_tokens = 0, 0
        self.phases: dict[str, int] = {}
        self.events: list[Stepped | Validation | Saving] = []
        self.first_step, self.position = 1, 0  # the position counts samples, over all epochs
        self.saved_step: int | None = None
        self.has_learnt = task.resume_from is not None
        if task.resume_from:
            self._restore(SavedStep(task.resume_from))
        else:
            self.engine.state()  # allocates the optimizer's state, so that the first step peaks as later ones do
        # The first step is too slow to time anyway, so it is the one to meter; but compiling takes memory of its own.
        self.metered_step = self.first_step + 1 if self.recipe.compile else self.first_step
        # Causal attention needs no mask for padding on the right, and is faster without. A router's statistics do.
        config: Any = self.engine.model.config
        self.needs_mask = bool(getattr(config.get_text_config(), "output_router_logits", False))

    def run(self) -> Outcome:
        task, recipe = self.task, self.recipe
        with Saver(task.out, keep=recipe.keep, assets=self._assets(), background=task.background_save) as saver:
            for step in range(self.first_step, recipe.steps + 1):
                self._step(step)
                saver.check()
                stopping = self.rank.should_stop() and step < recipe.steps
                saving = step == recipe.steps or _due(step, recipe.save_every)
                if stopping:  # time is short: a scheduler's kill follows its SIGTERM
                    self._tell(Stopping(step=step))
                    self._save(saver, step, None)
                    break
                validation_loss = self._validate(step) if saving or _due(step, recipe.eval_every) else None
                if saving:
                    self._save(saver, step, validation_loss)
            checkpoint = saver.wait()
        return Outcome(
            peak_bytes=self.peak_bytes,
            phases=self.phases,
            machine=describe_machine([self.rank.device]),
            events=tuple(self.events),
            checkpoint=checkpoint,
        )

    def _restore(self, saved: SavedStep) -> None:
        state = self.engine.state()
        saved.load_into(state)
        self.engine.load_state(state)
        self.first_step, self.position, self.saved_step = saved.number + 1, saved.extra()["position"], saved.number

    def _assets(self) -> dict[str, bytes]:
        if (lora := self.engine.lora_config) is None:
            return self.task.assets
        base = {"base_model_name_or_path": self.task.base_model, "revision": self.task.setup.model.revision}
        return self.task.assets | model_assets(dataclasses.replace(lora, task_type="CAUSAL_LM", **base))

    def _step(self, step: int) -> None:
        started = now(self.rank.device)
        positions = range(self.position, self.position + self.batch_size)
        rows = self.samples.rows([sample_at(position, len(self.samples), self.recipe.seed) for position in positions])
        lr = self.recipe.lr_at(step)
        tokens = rows.real_tokens if self.skips_padding else rows.input_ids.size
        metered = step <= self.metered_step or tokens > METER_AGAIN * self.metered_tokens
        result = self._metered_update(rows, lr) if metered else self.engine.step(self._batch(rows), lr)
        seconds = now(self.rank.device) - started
        if metered:
            self._keep_peak(tokens, afresh=step <= self.metered_step)
        if not math.isfinite(result.loss):
            raise self._diverged(f"the loss is {result.loss} at step {step}")
        if result.skipped:
            self._check_overflow(step, rows, result.loss_scale)
        else:
            self.has_learnt = True
        self.position += self.batch_size
        self._tell(
            Stepped(
                step=step,
                loss=result.loss,
                grad_norm=None if result.skipped else result.grad_norm,
                lr=lr,
                loss_scale=result.loss_scale,
                seconds=seconds,
                typical=not metered,
                tokens=tokens,
                real_tokens=rows.real_tokens,
                relative_flops=self.flops.relative(rows) if self.flops else 1.0,
            )
        )

    def _check_overflow(self, step: int, rows: Rows, loss_scale: float | None) -> None:
        """Go on past a skipped step only while a lower loss scale could still mend it."""
        is_last = step == self.recipe.steps
        no_more_tries = loss_scale is not None and (is_last or loss_scale <= MIN_LOSS_SCALE)
        if loss_scale is None or (no_more_tries and not self.engine.is_finite_unscaled(self._batch(rows))):
            raise self._diverged(f"the gradients are not finite at step {step}")
        if is_last and not self.has_learnt:
            raise RunError(
                f"every step overflowed in fp16 and was skipped, so nothing was learnt; "
                f"the loss scale fell to {loss_scale:g}",
                "start it lower with --loss-scale, take more --steps, or use bf16",
            )

    def _metered_update(self, rows: Rows, lr: float) -> StepResult:
        self.engine.on_phase = self.meter.mark
        with self.meter:
            result = self.engine.step(self._batch(rows), lr)
        self.engine.on_phase = None
        return result

    def _keep_peak(self, tokens: int, *, afresh: bool) -> None:
        self.metered_tokens = tokens
        if afresh or self.meter.peak_bytes > self.peak_bytes:
            self.peak_bytes, self.phases = self.meter.peak_bytes, self.meter.phases

    def _batch(self, rows: Rows) -> Batch | Documents:
        mask = torch.from_numpy(rows.present) if self.needs_mask and not rows.present.all() else None
        batch = Batch(torch.from_numpy(rows.input_ids), torch.from_numpy(rows.labels), mask)
        return batch if rows.starts is None else Documents(batch, torch.from_numpy(rows.starts))

    def _validate(self, step: int) -> float | None:
        if not self.eval_samples:
            return None
        count = total = len(self.eval_samples)
        if self.recipe.eval_batches:
            count = min(total, self.recipe.eval_batches * self.batch_size)
        loss_sum, tokens = 0.0, 0
        for start in range(0, count, self.batch_size):
            indices = [index * total // count for index in range(start, min(start + self.batch_size, count))]
            result = self.engine.evaluate(self._batch(self.eval_samples.rows(indices)))
            loss_sum, tokens = loss_sum + result.loss * result.tokens, tokens + result.tokens
            if self.rank.should_stop():
                return None
        if not math.isfinite(loss := loss_sum / tokens):
            raise self._diverged(f"the validation loss is {loss} after step {step}")
        self._tell(Validation(step=step, loss=loss, perplexity=perplexity(loss)))
        return loss

    def _save(self, saver: Saver, step: int, validation_loss: float | None) -> None:
        started = now(self.rank.device)
        state = self.engine.state()
        # A step's loss comes before its update, so it does not vouch for the weights that would be saved.
        if not self._all_finite(state["model"]):
            raise self._diverged(f"the weights are not finite after step {step}")
        saver.save(step, state, extra={"position": self.position}, validation_loss=validation_loss)
        self.saved_step = step
        self._tell(Saving(step=step, held_seconds=now(self.rank.device) - started))

    @torch.no_grad()
    def _all_finite(self, tensors: dict[str, torch.Tensor]) -> bool:
        own = map(local_part, tensors.values())
        extremes = [torch.stack(t.aminmax()).float() for t in own if t.numel() and t.is_floating_point()]
        return not self.rank.highest(bool(extremes) and not torch.cat(extremes).isfinite().all())

    def _diverged(self, fault: str) -> RunError:
        hint = "lower --lr, add --warmup, or use bf16 or fp32 in place of fp16"
        if self.saved_step is None:
            return RunError(f"{fault}: the run is stopped, and nothing is saved", hint)
        return RunError(
            f"{fault}: the run is stopped, and nothing past step {self.saved_step} is saved",
            f"{hint}; --resume carries on from step {self.saved_step}",
        )

    def _tell(self, event: Stepped | Validation | Saving | Stopping) -> None:
        if self.rank.index == 0:
            self.rank.emit(event)
            if not isinstance(event, Stopping):
                self.events.append(event)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
