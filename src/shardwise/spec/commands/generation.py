"""What to generate, and what came of it."""

from collections.abc import Sequence

from msgspec.structs import force_setattr

from shardwise.spec.errors import InputError, shown
from shardwise.spec.measurement import Measurement
from shardwise.spec.prediction import Prediction
from shardwise.spec.record import Record
from shardwise.spec.settings import flag_of
from shardwise.spec.units import parse_count, parse_number

_MAX_SEED = 2**63 - 1


class Decoding(Record, frozen=True, kw_only=True):
    """How prompts are put and tokens are chosen. None keeps the value in the model's own generation config."""

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()  # an answer ends before the first of these
    system: str | None = None
    raw: bool = False  # no chat template
    prompt_lookup: int | None = None  # guess this many tokens ahead from the prompt; greedy output stays the same

    def __post_init__(self) -> None:
        for name, example in (
            ("temperature", "0.7"),
            ("top_p", "0.9"),
            ("min_p", "0.05"),
            ("repetition_penalty", "1.1"),
        ):
            if (value := getattr(self, name)) is None:
                continue
            force_setattr(self, name, number := parse_number(value, flag_of(name), example=example))
            if name in ("top_p", "min_p") and number > 1:
                raise InputError(f"{flag_of(name)} must be at most 1, not {shown(value)}", f"write it like {example}")
            if name in ("top_p", "repetition_penalty") and not number:
                raise InputError(f"{flag_of(name)} must be above 0", f"write it like {example}")
        for name, limits in (("top_k", {"least": 0}), ("seed", {"least": 0, "most": _MAX_SEED}), ("prompt_lookup", {})):
            if (value := getattr(self, name)) is not None:
                force_setattr(self, name, parse_count(value, flag_of(name), **limits))
        force_setattr(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"--stop takes text that is not empty, not {shown(self.stop)}")
        if self.raw and self.system is not None:
            raise InputError("--system needs the chat template, which --raw leaves out", "give one of the two")


class Placing(Record, frozen=True, kw_only=True):
    """Where a model is about to be put."""

    prediction: Prediction


class Completion(Record, frozen=True, kw_only=True):
    text: str
    token_ids: tuple[int, ...]  # the new ones, with the token that ended them
    prompt_tokens: int
    finish_reason: str  # "end" (the model's own), "stop" (a stop text) or "length"


class Generation(Measurement, frozen=True, kw_only=True, tag="measurement"):
    """The answer of `generate`. Its one run covers all prompts."""

    outputs: tuple[Completion, ...]  # in the order of the prompts
    load_seconds: float
    first_token_seconds: float | None  # of the batch with the longest prompt
    decode_tokens_per_second: float | None  # None if no answer had a second token
    resident_bytes: int  # the most that the process's resident memory rose above its imports
    reading: str | None = None  # of the weights on disk: "mmap", "direct" or "buffered"
