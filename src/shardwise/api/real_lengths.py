"""Makes `--seq` a limit: a run that plans for itself does so for the longest sample that its data has."""

import math
from typing import TYPE_CHECKING

from shardwise.api.preparing import as_adapted, own_request, prepare
from shardwise.api.requests import ModelLike, model_of
from shardwise.launcher.gpu_support import require_usable_gpus
from shardwise.launcher.rank import is_main
from shardwise.search.layouts.candidates import choose_global_batch
from shardwise.spec.errors import InputError
from shardwise.spec.settings import Hardware, Settings

if TYPE_CHECKING:
    from shardwise.training.datasets import DataRequest, RunData
    from shardwise.training.inputs import Inputs

HEADROOM = 1 / 64  # of the longest sample: room for the labels and positions of a ragged step, which are not predicted


def for_real_lengths(
    model: ModelLike, settings: Settings, hardware: Hardware, wanted: "DataRequest"
) -> tuple[Settings, "tuple[Inputs, RunData] | None"]:
    """Return the settings to plan with, and what was read for them. Steps hold the same samples as at the limit."""
    from shardwise.launcher.rank_zero import on_rank_zero
    from shardwise.training.data.summary import SEQ_MULTIPLE
    from shardwise.training.datasets import read_data
    from shardwise.training.inputs import Inputs
    from shardwise.training.run import check_new_folder

    adapted = as_adapted(model_of(model), {})
    request = own_request(adapted, settings, hardware, "train")
    limit = request.workload.seq
    if not request.workload.facts.packs_sequences:
        return settings, None
    # Reading can take hours, so what can be refused without it is.
    if request.cluster.compute_kind == "gpu":
        require_usable_gpus([])  # the cards themselves are started once there is a plan
    if out := wanted.out:
        on_rank_zero(lambda: check_new_folder(out, wanted.options, adapters=request.workload.lora is not None))
    try:
        inputs = Inputs(adapted, wanted.options.tokenizer)
        data = read_data(wanted, inputs, limit, examples=1)
    except InputError:
        if is_main():  # a fault of the set-up comes first
            prepare(adapted, settings, hardware, task="train", force=wanted.options.force)
        raise
    multiple = math.lcm(SEQ_MULTIPLE, request.settings.tp or 1)
    seq = math.ceil(data.longest * (1 + HEADROOM) / multiple) * multiple
    if seq < limit:
        settings = settings.replace(seq=seq)
        if (samples := choose_global_batch(request)) != choose_global_batch(request.changed(seq=seq)):
            settings = settings.replace(global_batch=samples)
    return settings, (inputs, data)
