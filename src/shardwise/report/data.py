"""Shows what training would learn from some data: in full for `data`, and in a few lines for `train`."""

from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from shardwise.report.sheet import INDENT, Cell, Page, Sheet, counted, printable
from shardwise.spec.commands.data import DataSummary, TextSpan

BAR_CELLS = 36
SPAN_CHARS, SHORT_SPAN_CHARS = 600, 60  # a longer span loses its middle
SHORT_SPANS = 4


def data_view(summary: DataSummary) -> RenderableType:
    def fill(sheet: Sheet) -> None:
        sheet.line(f"{summary.data}: {_format_words(summary)}", "bold")
        sheet.line(_token_words(summary))
        sheet.gap()
        most = max(each.count for each in summary.histogram)
        rows: list[list[Cell]] = [
            [
                f"{each.least:,} to {each.most:,}",
                f"{each.count:,}",
                Text("█" * -(-BAR_CELLS * each.count // most), "red" if _is_cut(summary, each.least) else "cyan"),
            ]
            for each in summary.histogram
        ]
        sheet.columns([["Tokens", "count", ""], *rows], right=[1], heading=True)
        sheet.gap()
        sheet.labelled("Lengths", _length_words(summary), _fit_words(summary))
        if summary.stop_tokens:
            sheet.labelled("Stops at", " ".join(summary.stop_tokens))
        if held_out := summary.validation:
            sheet.labelled("Held out", f"{held_out.data}: {_format_words(held_out)}")

    return Group(Page(fill), _Examples(summary.examples))


def short_form(summary: DataSummary) -> Iterator[str]:
    yield printable(f"Data: {_format_words(summary)}. {_token_words(summary)}")
    if summary.conversations:
        yield f"Lengths: {_length_words(summary)}. {_fit_words(summary)}"
        for spans in summary.examples:
            shown = (_bracketed(span, SHORT_SPAN_CHARS, "⟦⟧") for span in spans[:SHORT_SPANS])
            yield f"Learnt, in ⟦ ⟧: {''.join(shown)}{' ...' if len(spans) > SHORT_SPANS + 1 else ''}"
    if held_out := summary.validation:
        yield printable(f"Validation: {held_out.data}: {_format_words(held_out)}")


class _Examples:
    """Examples show samples with their line breaks. Brackets mark what is learnt, so colour is not needed."""

    def __init__(self, examples: Sequence[Sequence[TextSpan]]) -> None:
        self._examples = examples

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        opening, closing = brackets = ("[[", "]]") if options.ascii_only else ("⟦", "⟧")
        for number, spans in enumerate(self._examples, 1):
            yield Text()
            yield Text.assemble((f"Sample {number}", "bold"), (f", learnt within {opening} {closing}", "dim"))
            text = Text()
            for span in spans:
                text.append(_bracketed(span, SPAN_CHARS, brackets, "\\n\n"), "green" if span.learnt else "dim")
            text.rstrip()
            for line in text.wrap(console, max(options.max_width - len(INDENT), 20), overflow="fold"):
                yield Text(INDENT) + line


def _bracketed(span: TextSpan, limit: int, brackets: Sequence[str], line_break: str = "\\n") -> str:
    text = span.text
    if len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-(limit // 2) :]}"
    text = line_break.join(printable(line.replace("\t", "\\t")) for line in text.split("\n"))
    return f"{brackets[0]}{text}{brackets[1]}" if span.learnt else text


def _is_cut(summary: DataSummary, tokens: int) -> bool:
    return bool(summary.conversations) and tokens > summary.seq


def _format_words(summary: DataSummary) -> str:
    nouns = {"text": "document", "token ids": "sequence"}
    return ", ".join(f"{name} ({counted(count, nouns.get(name, 'row'))})" for name, count in summary.formats.items())


def _token_words(summary: DataSummary) -> str:
    share = summary.learnt_tokens / summary.tokens
    samples = counted(summary.samples, "sample")
    return f"{summary.learnt_tokens:,} of {summary.tokens:,} tokens are learnt ({share:.0%}), in {samples}"


def _length_words(summary: DataSummary) -> str:
    return f"median {summary.median_tokens:,} tokens, longest {summary.longest_tokens:,}"


def _fit_words(summary: DataSummary) -> str:
    at = f"At --seq {summary.seq}"
    if not summary.conversations:
        return f"{at}, text is cut into samples, and none is lost"
    kept = "all" if summary.suggested_seq and summary.suggested_seq >= summary.longest_tokens else "99%"
    advice = f"--seq {summary.suggested_seq} keeps {kept} whole"
    if not (summary.cut or summary.left_out):
        return f"{at}, none is cut; {advice}"
    cut, left_out = (f"{count:,} ({count / summary.conversations:.1%})" for count in (summary.cut, summary.left_out))
    return (
        f"{at}, {cut} are cut and {left_out} left out, which loses {summary.lost_tokens:,} tokens of answers; {advice}"
    )
