"""Defines the options and the results of `generate`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from msgspec.structs import force_setattr

from shardwise.spec import parsers
from shardwise.spec.errors import InputError, shown
from shardwise.spec.measurement import Measurement
from shardwise.spec.options import Option, parse_options
from shardwise.spec.prediction import Prediction
from shardwise.spec.record import Record

_MAX_SEED = 2**63 - 1


_prompts = partial(Option, "Prompts")
_sampling = partial(Option, "Sampling")


class Decoding(Record, frozen=True, kw_only=True):
    """These options say how prompts are put and tokens are chosen. None keeps the model's own generation config."""

    system: Annotated[str | None, _prompts("TEXT", "A system message for the chat template.")] = None
    raw: Annotated[bool, _prompts("", "No chat template: continue the text as it is.")] = False
    temperature: Annotated[
        float | None, _sampling("X", "0 is greedy. Defaults are the model's own.", parsers.number("0.7"))
    ] = None
    top_k: Annotated[int | None, _sampling("N", "Sample among the N likeliest tokens; 0 is all.", parsers.count(0))] = (
        None
    )
    top_p: Annotated[
        float | None,
        _sampling("P", "Among the likeliest that add up to P.", parsers.number("0.9", positive=True, most=1)),
    ] = None
    min_p: Annotated[
        float | None,
        _sampling("P", "Among those at least P times as likely as the best.", parsers.number("0.05", most=1)),
    ] = None
    repetition_penalty: Annotated[
        float | None,
        _sampling("X", "Above 1, tokens that were used are less likely.", parsers.number("1.1", positive=True)),
    ] = None
    seed: Annotated[int | None, _sampling("N", "Makes sampling repeatable.", parsers.count(0, most=_MAX_SEED))] = None
    stop: Annotated[Sequence[str], _sampling("TEXT", "End an answer before this text. May repeat.", multiple=True)] = ()
    prompt_lookup: Annotated[
        int | None, _sampling("N", "Guess N tokens ahead from the prompt; speeds up editing.", parsers.count())
    ] = None

    def __post_init__(self) -> None:
        parse_options(self)
        force_setattr(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"--stop takes text that is not empty, not {shown(self.stop)}")
        if self.raw and self.system is not None:
            raise InputError("--system needs the chat template, which --raw leaves out", "give one of the two")


class Placing(Record, frozen=True, kw_only=True):
    """This record says where a model is about to be put."""

    prediction: Prediction


class Completion(Record, frozen=True, kw_only=True):
    text: str
    token_ids: tuple[int, ...]  # the new ones, with the token that ended them
    prompt_tokens: int
    finish_reason: str  # "end" (the model's own), "stop" (a stop text) or "length"


class Generation(Measurement, frozen=True, kw_only=True, tag="measurement"):
    """A generation is the answer of `generate`. Its one run covers all prompts."""

    outputs: tuple[Completion, ...]  # in the order of the prompts
    load_seconds: float
    first_token_seconds: float | None  # of the batch with the longest prompt
    decode_tokens_per_second: float | None  # None if no answer had a second token
    resident_bytes: int  # the most that the process's resident memory rose above its imports
    reading: str | None = None  # of the weights on disk: "mmap", "direct" or "buffered"
