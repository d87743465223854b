"""Implements `generate`, which answers prompts on whatever devices there are."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwise.api.answers import plan_result
from shardwise.api.loading import load_prepared
from shardwise.api.plan_files import PlanLike, plan_from
from shardwise.api.preparing import as_adapted, prepare
from shardwise.api.requests import ModelLike, hardware_of, make_request, model_of, settings_of
from shardwise.console import progress, warn
from shardwise.cost.memory.offload import device_places, offloads
from shardwise.models.hub import fetch
from shardwise.regression.subject import subject_of
from shardwise.spec.commands.generation import Completion, Decoding, Generation
from shardwise.spec.errors import InputError, require_extra, shown
from shardwise.spec.measurement import Run
from shardwise.spec.model import Model
from shardwise.spec.plan import GenerationPlan, PlanResult
from shardwise.spec.prediction import Prediction
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.units import format_bytes

if TYPE_CHECKING:
    from shardwise.inference.decoding import Decoded
    from shardwise.inference.prompts import Prompt

MAX_BATCH = 64  # unless asked for more; by then arithmetic, not the weights' traffic, sets the pace
BUDGET_TOLERANCE = 1.05

OnText = Callable[[int, str], None]


class GenerationRequest(NamedTuple):
    """A generation request holds every argument of `generate` but the prompts and their callback."""

    model: ModelLike
    settings: Settings | None = None
    on: str | Hardware | None = None
    plan: PlanLike | None = None
    decoding: Decoding = Decoding()
    offload: bool = True
    force: bool = False
    on_plan: Callable[[Prediction], None] | None = None  # called before any weight is downloaded or read


def generate(
    model: ModelLike,
    prompts: "Prompt | Sequence[Prompt]",
    settings: Settings | None = None,
    on: str | Hardware | None = None,
    *,
    plan: PlanLike | None = None,
    decoding: Decoding | None = None,
    on_text: OnText | None = None,
    offload: bool = True,
    force: bool = False,
) -> Generation:
    """Answer one prompt or several. Each is text, a list of chat messages, or a list of token ids.

    The plan is made for these prompts' length and number. `on_text(index, text)` is given each answer as it grows.
    """
    return answer(
        GenerationRequest(model, settings, on, plan, decoding or Decoding(), offload, force), prompts, on_text
    )


def answer(request: GenerationRequest, prompts: "Prompt | Sequence[Prompt]", on_text: OnText | None) -> Generation:
    session = _Session(request)
    encoded = [session.encode(prompt) for prompt in _listed(prompts)]
    lengths = [len(ids) for ids in encoded]
    session.start(_shaped(lengths, _batch(request, session.model, lengths)))
    batches = session.decoder.batches(lengths, session.plan.batch)
    outputs: dict[int, Completion] = {}
    shows = len(batches) > 1 and request.on_plan is not None
    with session.measured(), progress("Generating", len(encoded), unit="prompts", enabled=shows) as bar:
        for indices in batches:
            relay = partial(_relay, on_text, indices) if on_text else None
            outputs |= zip(indices, session.run([encoded[index] for index in indices], relay), strict=True)
            bar.advance(len(indices))
    return session.result([outputs[index] for index in range(len(encoded))])


def _shaped(lengths: Sequence[int], batch: int) -> Settings:
    """Return the settings that hold for any batch of these prompts."""
    return Settings(seq=max(lengths), batch=batch, padded=True if batch > 1 and len(set(lengths)) > 1 else None)


def _relay(on_text: OnText, indices: Sequence[int], row: int, text: str) -> None:
    on_text(indices[row], text)


class Chat:
    """A chat holds a conversation. Room is kept for `seq` tokens of history, and the oldest turns make way."""

    def __init__(self, request: GenerationRequest) -> None:
        self._session = _Session(request)
        self._session.encode([{"role": "user", "content": "Hello"}])  # a model that cannot chat fails before it loads
        self._session.start(Settings(batch=1))
        self._messages: list[dict[str, str]] = []
        self._outputs: list[Completion] = []

    def reply(self, text: str, on_text: OnText | None) -> None:
        messages = [*self._messages, {"role": "user", "content": text}]
        room = self._session.plan.workload.seq
        while len(ids := self._session.encode(messages)) > room:
            if len(messages) == 1:
                raise InputError(f"that message has {len(ids):,} tokens, and there is room for {room:,}", "raise --seq")
            messages = messages[2:]
        if len(messages) <= len(self._messages):
            warn(f"the oldest turns were dropped, to stay within {room:,} tokens (--seq)")
        with self._session.measured():
            self._outputs += self._session.run([ids], on_text)
        self._messages = [*messages, {"role": "assistant", "content": self._outputs[-1].text}]

    def clear(self) -> None:
        self._messages = []

    def result(self) -> Generation:
        result, seq = self._session.result(self._outputs), self._session.plan.workload.seq
        return result.replace(notes=(*result.notes, f"The predictions are for a full history of {seq:,} tokens."))


class _Session:
    """A session takes a model from loading its tokenizer to its last token, and gathers measurements on the way."""

    def __init__(self, request: GenerationRequest) -> None:
        require_extra("run", "generate")
        from shardwise.api import running  # noqa: F401
        from shardwise.inference import decoding, loading, prequantized, prompts  # noqa: F401 (imports do not count as use)
        from shardwise.meter import rss

        if not isinstance(request.decoding, Decoding):
            raise InputError(f"`decoding` must be a shardwise.Decoding, not {shown(request.decoding)}")
        self._request = request
        self.model = as_adapted(model_of(request.model), {})
        prequantized.require_loadable(self.model)
        self._imports_bytes = rss.resident_bytes()
        folder = fetch(self.model, weights=False)
        self._tokenizer = prompts.load_tokenizer(folder, trust_remote_code=self.model.trust_remote_code)
        self._batches: list[Decoded] = []
        self._peaks: dict[Any, int] = {}
        self._resident_bytes = 0

    def encode(self, prompt: "Prompt") -> list[int]:
        from shardwise.inference.prompts import encode

        ids = encode(prompt, self._tokenizer, self._request.decoding)
        vocab = self.model.shape.vocab if self.model.shape else self.model.config.get("vocab_size")
        if strange := [token for token in ids if token < 0 or (vocab and token >= vocab)]:
            raise InputError(
                f"the prompt holds the token id {strange[0]:,}, and the model knows 0 to {(vocab or 0) - 1:,}",
                "check that the tokenizer belongs to this model",
            )
        return ids

    def start(self, actual: Settings) -> None:
        import torch

        from shardwise.inference.decoding import Decoder

        request, settings = self._request, settings_of(self._request.settings)
        if request.decoding.stop and self._tokenizer is None:
            raise InputError("--stop needs a tokenizer, and the model's folder holds none")
        if request.decoding.prompt_lookup and not settings.prefill_chunk:
            actual = actual.replace(prefill_chunk=0)
        self._prepared = prepare(
            self.model,
            settings,
            request.on,
            request.plan,
            task="generate",
            force=request.force,
            offload=request.offload,
            actual=actual.replace(new_tokens=settings.new_tokens),
        )
        assert isinstance(self._prepared.plan, GenerationPlan)
        self.plan = self._prepared.plan
        if request.decoding.prompt_lookup and self.plan.prefill_chunk:
            raise InputError("--prompt-lookup reads the prompt whole, not in chunks", "plan with --prefill-chunk 0")
        if request.on_plan:
            request.on_plan(self._prepared.prediction)
        started = time.perf_counter()
        with self._guarded():
            self._loaded = load_prepared(self._prepared, {}, {}, quiet=request.on_plan is None)
        self._load_seconds = time.perf_counter() - started
        if not self._loaded.model.can_generate():
            raise InputError(
                f"{type(self._loaded.model).__name__} has no `generate`", "its class must inherit GenerationMixin"
            )
        self.decoder = Decoder(self._loaded.model, self._tokenizer, request.decoding, self.plan.workload.new_tokens)
        if request.decoding.seed is not None:
            torch.manual_seed(request.decoding.seed)

    def run(self, prompts: Sequence[Sequence[int]], on_text: OnText | None) -> list[Completion]:
        with self._guarded():
            self._batches.append(self.decoder.run(prompts, on_text))
        return self._batches[-1].completions

    def _guarded(self) -> contextlib.AbstractContextManager[None]:
        from shardwise.api.running import guarded_run

        return guarded_run(self._prepared)

    @contextlib.contextmanager
    def measured(self) -> Iterator[None]:
        from shardwise.meter.memory import MemoryMeter
        from shardwise.meter.rss import RssWatch

        with contextlib.ExitStack() as stack:
            watch = stack.enter_context(RssWatch())
            gpus = [(place, device) for place, device in self._loaded.target.devices.items() if place != "cpu"]
            meters = {place: stack.enter_context(MemoryMeter(device)) for place, device in gpus}
            yield
        self._resident_bytes = max(self._resident_bytes, watch.peak_bytes - self._imports_bytes)
        peaks: dict[int | str, int] = {place: meter.peak_bytes for place, meter in meters.items()}
        peaks["cpu"] = self._loaded.ram_bytes() + (0 if gpus else watch.growth_bytes)
        for place, peak in peaks.items():
            self._peaks[place] = max(self._peaks.get(place, 0), peak)

    def result(self, outputs: Sequence[Completion]) -> Generation:
        from shardwise.meter.machine import describe_machine

        plan, batches, streamer = self.plan, self._batches, self._loaded.streamer
        tokens = sum(len(output.token_ids) for output in outputs)
        decode_seconds = sum(batch.decode_seconds for batch in batches)
        seconds = decode_seconds + sum(batch.first_token_seconds for batch in batches)
        places = [place for place in device_places(plan.weight_map, plan.cluster) if place != "disk"]
        peaks = tuple(self._peaks.get(place, 0) for place in places)
        longest = max(batches, key=lambda batch: max(each.prompt_tokens for each in batch.completions), default=None)
        return Generation(
            command="generate",
            subject=subject_of(plan),
            runs=(Run(tokens_per_second=tokens / seconds, peak_bytes=peaks),) if batches else (),
            prediction=self._prepared.prediction,
            machine=describe_machine(self._loaded.target.devices.values()),
            notes=self._overshoot(),
            outputs=tuple(outputs),
            load_seconds=self._load_seconds,
            first_token_seconds=longest.first_token_seconds if longest else None,
            decode_tokens_per_second=(tokens - len(outputs)) / decode_seconds if decode_seconds else None,
            resident_bytes=self._resident_bytes,
            reading=streamer.reading if streamer else None,
        )

    def _overshoot(self) -> tuple[str, ...]:
        ram = self.plan.cluster.main
        if ram.kind != "cpu" or self._resident_bytes <= BUDGET_TOLERANCE * ram.capacity_bytes:
            return ()
        return (f"That is over the budget of {format_bytes(ram.capacity_bytes)}: --reserve sets more of it aside.",)


def _listed(prompts: Any) -> list[Any]:
    """Return the prompts as a list, whether one was given or many."""
    if isinstance(prompts, str):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not isinstance(items, Sequence) or not items:
        raise InputError(f"there is no prompt in {shown(prompts)}", "give some text, or a list of texts")
    return [items] if isinstance(items[0], int | dict) else list(items)


def _batch(request: GenerationRequest, model: Model, lengths: Sequence[int]) -> int:
    """Choose the batch size: all prompts up to `MAX_BATCH`, unless fewer are faster or only fewer fit."""
    settings, count = settings_of(request.settings), len(lengths)
    if request.decoding.prompt_lookup:
        if min(settings.batch or 1, count) > 1:
            raise InputError("--prompt-lookup takes one prompt at a time", "leave out --batch")
        return 1
    if settings.batch or request.plan is not None:
        return min(count, settings.batch or plan_from(request.plan).batch)  # type: ignore[arg-type]

    def planned(batch: int) -> PlanResult:
        asked = settings.replace(**_shaped(lengths, batch).given())
        question = make_request(model, asked, hardware_of(request.on), "generate", searches=True, to_run=True)
        return plan_result(question.replace(offload=request.offload), limits=False)

    batch = min(count, MAX_BATCH)
    larger = planned(batch) if batch > 1 else None
    while larger and batch > 1:
        assert isinstance(larger.plan, GenerationPlan)
        timed = larger.prediction.tokens_per_second is not None
        if larger.fits and not (timed and offloads(larger.plan.device_map, larger.plan.cluster)):
            break
        smaller = planned(half := -(-batch // 2))
        if larger.fits and (smaller.prediction.tokens_per_second or 0) <= (larger.prediction.tokens_per_second or 0):
            break
        batch, larger = half, smaller
    return batch
