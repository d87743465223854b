"""Turns sources into token ids, and says which of them are learnt."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from shardwise.spec.commands.training import DataRules
from shardwise.spec.errors import InputError
from shardwise.training.data.chat import ChatRenderer, Rendered
from shardwise.training.data.formats import Item, RowReader
from shardwise.training.data.items import Conversation, Findings, Passage
from shardwise.training.data.sources import DataSource

BATCH_CHARS = 2**18  # enough to keep the tokenizer's threads busy, and little to hold


class Encoded(NamedTuple):
    """This record holds the tokens of a passage or a conversation."""

    ids: list[int]
    place: str
    learnt: bytearray | None = None  # of a conversation: 1 for each token that is learnt
    closes: bool = True  # of a passage: its document ends with it


class Encoder:
    """An encoder reads data for one model, which stops at `end_ids`. It gathers what the user should know of it."""

    def __init__(self, tokenizer: Any, end_ids: Sequence[int], rules: DataRules) -> None:
        self.tokenizer, self.end_ids, self.rules = tokenizer, end_ids, rules
        self.findings = Findings()
        self.formats: Counter[str] = Counter()
        self._stops: set[str] = set()
        self._adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._added_ids = set(tokenizer.get_added_vocab().values())

    @property
    def stop_ids(self) -> list[int]:
        """Return the ids that have ended something learnt."""
        return sorted(self.tokenizer.convert_tokens_to_ids(list(self._stops)))

    def encode(self, sources: Sequence[DataSource]) -> Iterator[Encoded]:
        for batch in _batched(self._texts(chain.from_iterable(map(self._read, sources)))):
            yield from self._passages([item for item in batch if isinstance(item, Passage)])
            yield from self._conversations([item for item in batch if isinstance(item, Rendered)])

    def _read(self, source: DataSource) -> Iterator[Item]:
        return RowReader(self.rules.columns, self.findings, has_template=bool(self.tokenizer.chat_template)).read(
            source
        )

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, self.end_ids, self.findings, self._stops)

    def _texts(self, items: Iterable[Item]) -> Iterator[Passage | Rendered]:
        for item in items:
            if isinstance(item, Conversation):
                self.formats[item.format] += 1
                yield from self._rendered(item)
                continue
            if item.opens:
                self.formats["text"] += 1
            yield item

    def _rendered(self, conversation: Conversation) -> Iterator[Rendered]:
        parts = [conversation]
        if self.rules.split_turns and conversation.learnt:
            parts = [
                conversation.replace(messages=conversation.messages[: turn + 1], learnt=frozenset([turn]))
                for turn in sorted(conversation.learnt)
            ]
        return filter(None, map(self._renderer.render, parts))

    def _tokenized(self, texts: list[str], **options: Any) -> Any:
        unwanted = dict.fromkeys(("add_special_tokens", "return_attention_mask", "return_token_type_ids"), False)
        return self.tokenizer(texts, verbose=False, **unwanted, **options)

    def _passages(self, passages: list[Passage]) -> Iterator[Encoded]:
        if not passages:
            return
        for passage, ids in zip(passages, self._tokenized([each.text for each in passages])["input_ids"], strict=True):
            if not ids:
                raise InputError(
                    f"{passage.place}: the tokenizer gives no tokens for it", "check the model's tokenizer"
                )
            has_bos, has_eos = self._has_special_tokens(passage, ids)
            if passage.opens and self._adds_bos and not has_bos:
                ids.insert(0, self.tokenizer.bos_token_id)
            if passage.closes and self.tokenizer.eos_token:
                self._stops.add(self.tokenizer.eos_token)
                if not has_eos:
                    ids.append(self.tokenizer.eos_token_id)
            yield Encoded(ids, passage.place, closes=passage.closes)

    def _has_special_tokens(self, passage: Passage, ids: list[int]) -> tuple[bool, bool]:
        """Say whether a text begins and ends with its special tokens already, as one that a template has formatted."""
        eos = self.tokenizer.eos_token
        return ids[0] == self.tokenizer.bos_token_id, bool(eos) and passage.text.rstrip().endswith(eos)

    def _conversations(self, conversations: list[Rendered]) -> Iterator[Encoded]:
        if not conversations:
            return
        is_fast = self.tokenizer.is_fast
        encoded = self._tokenized([each.text for each in conversations], return_offsets_mapping=is_fast)
        for index, (conversation, ids) in enumerate(zip(conversations, encoded["input_ids"], strict=True)):
            answers = bytearray(len(ids))
            for start, end in conversation.spans:
                if is_fast:
                    first, last = self._overlapping(ids, encoded["offset_mapping"][index], start, end)
                else:  # no character offsets: count in tokens
                    heads = [conversation.text[:start].rstrip(" "), conversation.text[:end]]
                    first, last = map(len, self._tokenized(heads)["input_ids"])
                answers[first:last] = b"\1" * len(answers[first:last])
            if conversation.is_plain and self._adds_bos and ids[0] != self.tokenizer.bos_token_id:
                ids.insert(0, self.tokenizer.bos_token_id)
                answers.insert(0, 0)
            yield Encoded(ids, conversation.place, answers)

    def _overlapping(self, ids: list[int], offsets: list[tuple[int, int]], start: int, end: int) -> tuple[int, int]:
        """Return the range of the tokens that hold some of a span's characters."""
        first, last = bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
        if first + 1 < last and ids[first] in self._added_ids and offsets[first][0] < start:
            first += 1  # the prompt's last token, which has swallowed the white space after it
        return first, last


def _batched(items: Iterator[Passage | Rendered]) -> Iterator[list[Passage | Rendered]]:
    batch: list[Passage | Rendered] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item.text)
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch
