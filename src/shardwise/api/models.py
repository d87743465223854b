"""Lists the presets, each with how llama.cpp would run it on some devices."""

from shardwise.api.requests import hardware_of
from shardwise.hardware.cluster import describe, resolve_cluster
from shardwise.models.gguf.source import config_source
from shardwise.models.presets import presets
from shardwise.models.read import read_model
from shardwise.search.llama_cpp.answer import Placed, best_quant, rung_of
from shardwise.search.llama_cpp.request import LlamaCppRequest
from shardwise.spec.commands.models import ListedModel, Listing, LocalRun
from shardwise.spec.errors import InputError, unknown
from shardwise.spec.hardware import Cluster
from shardwise.spec.model import Model
from shardwise.spec.settings import Hardware, Settings

CONTEXT = 8192  # enough for a long chat
LEFT_OUT = ("f16", "iq2_m")  # Q8_0 is as good at half the size, and below Q2_K a smaller model does better


def list_models(word: str = "", on: str | Hardware | None = None, *, context: int | str | None = None) -> Listing:
    """List the presets whose name or Hub id has `word`. With devices `on`, list only those that run there.

    Each has the largest common quant that stays on the GPUs with `context` tokens, or else one that runs with RAM.
    """
    hardware = hardware_of(on)
    cluster, length = resolve_cluster(hardware, "generate"), Settings(max_model_len=context).max_model_len or CONTEXT  # type: ignore[arg-type]
    chosen = {name: each for name, each in presets().items() if word.lower() in " ".join((name, *each.hub)).lower()}
    if not chosen:
        raise unknown("preset", word, presets(), "`shardwise models` lists them all")
    rows = [
        ListedModel(
            name=name,
            model_type=shape.model_type,
            parameters=shape.parameters,
            active_parameters=shape.active_parameters,
            max_seq=shape.max_seq,
            hub=preset.hub,
            run=_run(model, hardware, cluster, min(length, shape.max_seq or length)),
        )
        for name, preset in chosen.items()
        if (shape := (model := read_model(name)).shape)
    ]
    listed = tuple(row for row in rows if row.run or hardware.on is None)
    used = cluster.replace(groups=tuple(group for group in cluster.groups if group.device.kind != "disk"))
    return Listing(models=listed, on=describe(used), has_gpu=cluster.compute_kind == "gpu", context=length)


def _run(model: Model, hardware: Hardware, cluster: Cluster, context: int) -> LocalRun | None:
    try:
        source = config_source(model)
    except InputError:  # llama.cpp does not have it
        return None
    settings, known = Settings(max_model_len=context), dict[str, Placed]()
    request = LlamaCppRequest(settings=settings, hardware=hardware, cluster=cluster, searches=False, source=source)
    solved = known.get(best_quant(request, tuple(each for each in source.quants if each not in LEFT_OUT), known))
    if not (solved and solved.is_safe):
        return None
    rung = rung_of(request, solved)
    return LocalRun(**{name: getattr(rung, name) for name in LocalRun.__struct_fields__})
