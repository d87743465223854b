"""Defines `shardwise gate`."""

import functools
from typing import Any

import click

from shardwise.cli.flags import Command, flag, gathered
from shardwise.cli.output import Output, check_output_flag, output_flags
from shardwise.spec.commands.gate import GateRules
from shardwise.spec.outputs import GATE_SUMMARY

EXIT_STATUS = {"pass": 0, "regression": 1, "inconclusive": 3, "not-comparable": 3}

EPILOG = """\b
Examples:
  shardwise measure tiny-llama --task train --runs 10 -o golden.json
  shardwise measure tiny-llama --task train --runs 10 -o run.json
  shardwise gate golden.json run.json --markdown summary.md
  shardwise gate golden.json run.json --only memory --any-device

\b
Exit status: 0 pass, 1 regression, 2 bad input,
3 inconclusive or not comparable."""


def _rules(**values: Any) -> GateRules:
    return GateRules(**{name: value for name, value in values.items() if value not in (None, ())})


_rule = functools.partial(flag, group="Rules")
_rule_flags = gathered(
    "rules",
    _rules,
    GateRules.__struct_fields__,
    [
        _rule("--tolerance", metavar="X%", help="The slowdown that is accepted. Default: 5%."),
        _rule("--memory-tolerance", metavar="X%", help="Each device's peak must grow by less. Default: 10%."),
        _rule("--loss-tolerance", metavar="X%", help="The rise in final loss that is accepted. Default: 2%."),
        _rule("--rule", metavar="robust|sigma", help="sigma: above the golden mean less three standard deviations."),
        _rule("--only", metavar="FIGURES", multiple=True, help="Judge only these: speed, memory, loss, with commas."),
        _rule("--any-device", is_flag=True, help="Compare runs from different processors or GPUs."),
    ],
)


@click.command("gate", cls=Command, epilog=EPILOG)
@click.argument("golden", metavar="GOLDEN.json", type=click.Path(readable=False))
@click.argument("run", metavar="RUN.json", type=click.Path(readable=False))
@_rule_flags
@flag("--markdown", group="Output", metavar="FILE", help="Also write a summary for a pull request.")
@output_flags()
def command(golden: str, run: str, rules: GateRules, markdown: str | None, output: Output) -> int:
    """Say whether a run regressed in speed, memory or loss.

    Compares two measurements from measure, bench or train, or two files that llama-bench or vllm bench serve saved.
    With a server's plan or estimate as GOLDEN.json, it shows the measured figures beside the predicted ones.
    """
    from shardwise.api.gating import gate

    check_output_flag("markdown", GATE_SUMMARY)
    result = gate(golden, run, rules, markdown=markdown)
    output.emit(result)
    return EXIT_STATUS[result.verdict]
