"""Runs one batch through transformers' `generate`, streaming its text and timing its tokens."""

import copy
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import transformers

from shardwise.inference.dispatch import home
from shardwise.modeling.blocks import has_own_code
from shardwise.spec.commands.generation import Completion, Decoding

OnText = Callable[[int, str], None]  # the row, and the text that has been added to it

_SAMPLING = ("top_k", "top_p", "min_p")


class Decoded(NamedTuple):
    completions: list[Completion]
    first_token_seconds: float
    decode_seconds: float


class Decoder(NamedTuple):
    model: Any
    tokenizer: Any
    decoding: Decoding
    new_tokens: int

    def batches(self, lengths: Sequence[int], size: int) -> list[list[int]]:
        """Batch prompts of like length together, so that little is padding. The longest go first.

        A model's own code may ignore padding masks, and then be wrong without a word, so its batches are never padded.
        """
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        runs = groupby(order, key=lambda index: lengths[index] if has_own_code(self.model) else 0)
        return [run[at : at + size] for run in (list(run) for _, run in runs) for at in range(0, len(run), size)]

    def run(self, prompts: Sequence[Sequence[int]], on_text: OnText | None = None) -> Decoded:
        config = self._config()
        inputs = self._padded(prompts, config.pad_token_id)
        ends = config.eos_token_id
        rows = [_Row(self, {ends} if isinstance(ends, int) else set(ends or ())) for _ in prompts]
        recorder = _Recorder(rows, on_text)
        stopping = transformers.StoppingCriteriaList([recorder] if self.decoding.stop else [])
        start = time.perf_counter()
        self.model.generate(**inputs, generation_config=config, streamer=recorder, stopping_criteria=stopping)
        recorder.end()
        completions = [
            Completion(
                text=row.text(),
                token_ids=tuple(row.ids),
                prompt_tokens=len(prompt),
                finish_reason=row.ended or "length",
            )
            for row, prompt in zip(rows, prompts, strict=True)
        ]
        return Decoded(completions, recorder.times[0] - start, recorder.times[-1] - recorder.times[0])

    def _config(self) -> Any:
        config, asked = copy.deepcopy(self.model.generation_config), self.decoding
        given = {name: value for name in (*_SAMPLING, "temperature") if (value := getattr(asked, name)) is not None}
        config.do_sample = asked.temperature != 0 and (bool(given) or bool(config.do_sample))
        # transformers fills what is None from the model's config again, so greedy needs the neutral values.
        changes: dict[str, Any] = given if config.do_sample else {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
        changes |= {"max_new_tokens": self.new_tokens, "max_length": None, "num_beams": 1, "num_return_sequences": 1}
        changes |= {"use_cache": True, "return_dict_in_generate": False}
        optional = {"repetition_penalty": asked.repetition_penalty, "prompt_lookup_num_tokens": asked.prompt_lookup}
        changes |= {name: value for name, value in optional.items() if value is not None}
        if config.pad_token_id is None or config.pad_token_id < 0:
            ends = config.eos_token_id
            changes["pad_token_id"] = ends if isinstance(ends, int) else next(iter(ends or ()), 0)
        for name, value in changes.items():
            setattr(config, name, value)
        return config

    def _padded(self, prompts: Sequence[Sequence[int]], pad: int) -> dict[str, torch.Tensor]:
        """Pad a decoder's prompts on the left, as it continues from the right edge, and an encoder's on the right."""
        longest = max(map(len, prompts))
        ids = torch.full((len(prompts), longest), pad)
        mask = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            start = 0 if self.model.config.is_encoder_decoder else longest - len(prompt)
            ids[row, start : start + len(prompt)] = torch.tensor(prompt)
            mask[row, start : start + len(prompt)] = 1
        inputs = {"input_ids": ids} if has_own_code(self.model) else {"input_ids": ids, "attention_mask": mask}
        return {name: tensor.to(home(self.model)) for name, tensor in inputs.items()}


class _Row:
    """A row collects one completion as it grows."""

    def __init__(self, decoder: Decoder, end_ids: set[int]) -> None:
        self.ids: list[int] = []
        self.ended: str | None = None
        self._tokenizer, self._stops, self._most = decoder.tokenizer, decoder.decoding.stop, decoder.new_tokens
        self._end_ids = end_ids
        self._sent = 0

    def add(self, token: int) -> None:
        if self.ended or len(self.ids) == self._most:
            return
        self.ids.append(token)
        if token in self._end_ids:
            self.ended = "end"
        elif self._stops and self.text() != self._decoded():
            self.ended = "stop"

    def _decoded(self) -> str:
        # Tidying spaces would change text that has been shown already.
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return "" if self._tokenizer is None else str(self._tokenizer.decode(self.ids, **options))

    def text(self) -> str:
        text = self._decoded()
        return text[: min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=len(text))]

    def unsent(self, *, final: bool) -> str:
        """Return the text not yet streamed, holding back half a character or what may become a stop text."""
        text = self.text()
        if not (final or self.ended):
            text = text.rstrip("\ufffd")
            held = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
            text = text[: len(text) - max(held, default=0)]
        new, self._sent = text[self._sent :], max(self._sent, len(text))
        return new


class _Recorder(transformers.StoppingCriteria):  # type: ignore[misc]
    """A recorder is transformers' streamer, for any batch size, and the criterion that ends rows at a stop text."""

    def __init__(self, rows: list[_Row], on_text: OnText | None) -> None:
        self.times: list[float] = []
        self._rows, self._on_text = rows, on_text
        self._past_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if not self._past_prompt:
            self._past_prompt = True
            return
        by_row = tokens.reshape(len(self._rows), -1).tolist()
        self.times.append(time.perf_counter())
        for row, new in zip(self._rows, by_row, strict=True):
            for token in new:
                row.add(token)
        self._send(final=False)

    def end(self) -> None:
        self._send(final=True)

    def _send(self, *, final: bool) -> None:
        if not self._on_text:
            return
        for index, row in enumerate(self._rows):
            if text := row.unsent(final=final):
                self._on_text(index, text)

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.tensor([row.ended is not None for row in self._rows], device=input_ids.device)
