"""Prepares a run's training and validation data: finds it, tokenizes it, and sums it up."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardwise.spec.commands.data import DataSummary
from shardwise.spec.commands.training import DATA_RULES_VERSION, DataRules, RunState, TrainOptions, as_names
from shardwise.spec.errors import InputError
from shardwise.training.data.finder import FoundData, find_data
from shardwise.training.data.samples import Corpus, Samples
from shardwise.training.data.sources import Split, lasting_name
from shardwise.training.data.summary import summarise
from shardwise.training.data.version_1 import find_version_1_data
from shardwise.training.inputs import Inputs


class RunData(NamedTuple):
    """Run data is a run's tokens, and what a checkpoint remembers of where they came from."""

    corpus: Corpus
    eval_corpus: Corpus | None
    rules: DataRules
    eval_names: tuple[str, ...]
    summary: DataSummary

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.corpus.entry.stop_ids if self.corpus.entry else ()

    @property
    def longest(self) -> int:
        """Return the tokens of the longest sample, of training or validation."""
        return max(Samples(corpus, self.summary.seq).longest for corpus in (self.corpus, self.eval_corpus) if corpus)


class DataRequest(NamedTuple):
    """A data request names the data of a run, or of the run that `before` belongs to if that is resumed."""

    names: Sequence[str]
    options: TrainOptions
    out: Path | None = None
    before: RunState | None = None

    @property
    def rules(self) -> DataRules:
        rules = self.before.data_rules if self.before else DataRules(version=DATA_RULES_VERSION)
        if rules.version > DATA_RULES_VERSION:
            raise InputError("a later shardwise began this run, and read its data by other rules", "upgrade shardwise")
        given = {name: getattr(self.options, name) for name in ("columns", "split_turns")}
        return rules.replace(**{name: value for name, value in given.items() if value is not None})

    def find(self, names: Sequence[str], split: Split) -> FoundData:
        if self.rules.version == 1:
            return find_version_1_data(names, split=split)
        return find_data(names, split=split, out=self.out, columns=self.rules.columns)


def read_data(request: DataRequest, inputs: Inputs, seq: int, *, examples: int) -> RunData:
    """Read and check all of the data, with so many samples spelt out in its summary."""
    options, rules = request.options, request.rules
    if not request.names:
        raise InputError("no data is given", "name a file, a folder or a Hub data set")
    found = request.find(request.names, "train")
    eval_names = as_names(options.eval_data or (request.before.eval_data if request.before else ()))
    held_out = request.find(eval_names, "validation") if eval_names else FoundData(found.validation)
    if not held_out.sources and (options.eval_every or options.eval_batches):
        raise InputError("there is nothing to validate on", "add --eval-data")

    corpus, eval_corpus = inputs.corpus(found.sources, rules, "Reading the data"), None
    tokenizer = inputs.tokenizer
    summary = summarise(corpus, seq, tokenizer, examples, found.notes)
    if held_out.sources:
        eval_corpus = inputs.corpus(held_out.sources, rules, "Reading the validation data")
        summary = summary.replace(validation=summarise(eval_corpus, seq, tokenizer, 0, held_out.notes))
    return RunData(corpus, eval_corpus, rules, tuple(map(lasting_name, eval_names)), summary)
