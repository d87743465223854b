"""Says whether a run regressed. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from shardwise.regression.reading import Recording, read_recording
from shardwise.regression.verdict import judge
from shardwise.spec.commands.gate import GateResult, GateRules
from shardwise.spec.files import PathLike, read_json
from shardwise.spec.limits import MAX_DOCUMENT_BYTES
from shardwise.spec.outputs import GATE_SUMMARY, write_output
from shardwise.spec.record import Record

Measured = PathLike | Record | Mapping[str, Any]


def gate(
    golden: Measured, run: Measured, rules: GateRules | None = None, *, markdown: PathLike | None = None
) -> GateResult:
    """Compare `run` with `golden`: each a measurement's file, the record itself, or its JSON as a dict.

    Figures are taken from `runs` alone. With `markdown`, a summary for a pull request is written to that file.
    """
    result = judge(_recording(golden, "golden measurement"), _recording(run, "new measurement"), rules or GateRules())
    if markdown is not None:
        from shardwise.report.gate import gate_markdown

        write_output(markdown, GATE_SUMMARY, gate_markdown(result))
    return result


def assert_no_regression(
    golden: Measured, run: Measured, rules: GateRules | None = None, *, allow_inconclusive: bool = False
) -> GateResult:
    """Run `gate` in a test suite, and raise `AssertionError` with the figures unless the verdict is `pass`."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    result = gate(golden, run, rules)
    if result.verdict != "pass" and not (allow_inconclusive and result.verdict == "inconclusive"):
        raise AssertionError(f"{result.verdict}: {result.summary}")
    return result


def _recording(source: Measured, what: str) -> Recording:
    if isinstance(source, Record):
        return read_recording(source.to_dict(), f"the {what}")
    if isinstance(source, Mapping):
        return read_recording(source, f"the {what}")
    return read_recording(read_json(source, what, limit_bytes=MAX_DOCUMENT_BYTES), f"the {what} {source}")
