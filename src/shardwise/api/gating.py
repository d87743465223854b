"""Says whether a run regressed. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from shardwise.regression.llama_bench import is_llama_bench, read_llama_bench
from shardwise.regression.reading import Recording, read_recording
from shardwise.regression.verdict import judge
from shardwise.regression.vllm_bench import is_vllm_bench, read_vllm_bench
from shardwise.spec.commands.gate import GateResult, GateRules
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike, read_json_values
from shardwise.spec.limits import MAX_DOCUMENT_BYTES
from shardwise.spec.outputs import GATE_SUMMARY, SERVER_KINDS, write_output
from shardwise.spec.record import Record

Measured = PathLike | Record | Mapping[str, Any] | list[Any]


def gate(
    golden: Measured, run: Measured, rules: GateRules | None = None, *, markdown: PathLike | None = None
) -> GateResult:
    """Compare `run` with `golden`: each a measurement's file, the record itself, or its JSON as a dict.

    Figures are taken from `runs` alone. With `markdown`, a summary for a pull request is written to that file.
    Both may be what a server's own benchmark saved. So may one, beside that server's plan or prediction.
    """
    result = _judged([_values(golden, "golden measurement"), _values(run, "new measurement")], rules or GateRules())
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


def _values(source: Measured, what: str) -> tuple[list[Any], str]:
    """Return the JSON values that a side holds, and its name for messages."""
    if isinstance(source, Record | Mapping | list):
        values = source if isinstance(source, list) else [source.to_dict() if isinstance(source, Record) else source]
        return values, f"the {what}"
    return read_json_values(source, what, limit_bytes=MAX_DOCUMENT_BYTES), f"the {what} {source}"


def _recording(values: list[Any], origin: str) -> Recording:
    if is_llama_bench(values):
        return read_llama_bench(values, origin)
    if is_vllm_bench(values):
        return read_vllm_bench(values, origin)
    if len(values) != 1 or not isinstance(values[0], Mapping):
        held = type(values[0]).__name__ if len(values) == 1 else "list"
        raise InputError(
            f"{origin} holds a JSON {held}", "it must be one object, or what llama-bench or vllm bench saves"
        )
    return read_recording(values[0], origin)


def _judged(sides: list[tuple[list[Any], str]], rules: GateRules) -> GateResult:
    for (values, origin), other in (sides, sides[::-1]):
        if len(values) == 1 and isinstance(values[0], Mapping) and values[0].get("kind") in SERVER_KINDS:
            from shardwise.api.servers import beside

            return beside(dict(values[0]), origin, _recording(*other), rules)
    return judge(_recording(*sides[0]), _recording(*sides[1]), rules)
