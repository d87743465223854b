"""Defines the answer of `shardwise data`."""

from shardwise.spec.documents import Document
from shardwise.spec.notes import Note
from shardwise.spec.record import Record

DEFAULT_EXAMPLES = 3


class TextSpan(Record, frozen=True, kw_only=True):
    """A span is a run of a sample's tokens that are all learnt, or all only read."""

    text: str
    learnt: bool
    token_ids: tuple[int, ...]


class LengthBin(Record, frozen=True, kw_only=True):
    """A bin counts the conversations and documents of `least` to `most` tokens."""

    least: int
    most: int
    count: int


class DataSummary(Document, frozen=True, kw_only=True, tag="data"):
    """A summary says what training at `seq` would learn from some data."""

    data: str
    formats: dict[str, int] = {}  # the rows, or documents, of each
    seq: int
    samples: int
    tokens: int
    learnt_tokens: int = 0  # within `seq`
    lost_tokens: int = 0  # of answers, past `seq`
    conversations: int = 0
    cut: int = 0  # conversations that lose their end
    left_out: int = 0  # conversations with no answer within `seq`
    suggested_seq: int | None = None  # it keeps 99% of the conversations whole
    median_tokens: int = 0
    longest_tokens: int = 0
    histogram: tuple[LengthBin, ...] = ()
    stop_tokens: tuple[str, ...] = ()  # the tuned model's end ids will hold these
    examples: tuple[tuple[TextSpan, ...], ...] = ()
    notes: tuple[Note, ...] = ()
    validation: "DataSummary | None" = None

    @property
    def warnings(self) -> list[str]:
        """Return the text of every note, the validation data's too."""
        return [note.text for note in self.notes] + (self.validation.warnings if self.validation else [])
