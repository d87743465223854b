"""Implements `preview_data`, which shows what training would learn."""

from shardwise.api.preparing import as_adapted
from shardwise.api.requests import ModelLike, model_of, settings_of
from shardwise.search.defaults import default_seq, with_model_defaults
from shardwise.spec.commands.data import DEFAULT_EXAMPLES, DataSummary
from shardwise.spec.commands.training import Data, TrainOptions, as_names
from shardwise.spec.errors import require_extra
from shardwise.spec.settings import Settings
from shardwise.spec.units import parse_count


def preview_data(
    model: ModelLike,
    data: Data,
    options: TrainOptions | None = None,
    *,
    settings: Settings | None = None,
    examples: int = DEFAULT_EXAMPLES,
) -> DataSummary:
    """Read `data` as `train` would with the same arguments, and sum it up. It needs no weights and trains nothing."""
    require_extra("run", "reading data")
    from shardwise.training.datasets import DataRequest, read_data
    from shardwise.training.inputs import Inputs

    read, options = as_adapted(model_of(model), {}), options or TrainOptions()
    seq = with_model_defaults(read, settings_of(settings)).seq or default_seq(read)
    count = parse_count(examples, "--examples", least=0)
    return read_data(DataRequest(as_names(data), options), Inputs(read, options.tokenizer), seq, examples=count).summary
