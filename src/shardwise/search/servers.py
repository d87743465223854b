"""Holds what the searches for inference servers share: the request, its flags, its fixes and `--on any`."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Self, TypeVar

from shardwise.hardware.catalogue import catalogue
from shardwise.hardware.cluster import describe, resolve_cluster
from shardwise.search.advice.changes import Change
from shardwise.search.advice.ranking import offer_of, ranked
from shardwise.spec.commands.catalogue import Card
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import Cluster
from shardwise.spec.notes import Note, assumption
from shardwise.spec.options import as_flags, as_list
from shardwise.spec.plan_options import asks_nothing, servers_with
from shardwise.spec.prediction import BasePrediction, Fix, HardwareOption
from shardwise.spec.record import Record
from shardwise.spec.settings import Hardware, Settings


class ServerRequest(Record, frozen=True, kw_only=True):
    settings: Settings
    hardware: Hardware
    cluster: Cluster
    searches: bool  # it is for `plan`

    def changed(self, *, on: str | None = None, **settings: Any) -> Self:
        request = self.replace(settings=self.settings.replace(**settings)) if settings else self
        if on is None:
            return request
        hardware = self.hardware.replace(on=on, num_gpus=None)
        return request.replace(hardware=hardware, cluster=resolve_cluster(hardware, "generate"))

    def on_gpus(self, count: int) -> str:
        """Spell the devices with more of the first GPU, so that there are `count` in all."""
        return describe(self.cluster.with_gpus(count))


Asked = TypeVar("Asked", bound=ServerRequest)


def refuse_other_flags(settings: Settings, server: str, own: Collection[str]) -> None:
    """Refuse a setting that the server does not have, since the answer would be about something else."""
    for name, value in settings.given().items():
        others = servers_with(name, value)
        if name in ("task", "stack") or (name in own and server in (others or (server,))):
            continue
        if not asks_nothing(name, value):
            way = f", or use --stack {others[0]}" if others else ""
            raise InputError(f"{as_flags({name: value})} does not go with {server}", f"leave it out{way}")


def defaults_note(settings: Settings, values: dict[str, Any]) -> Iterator[Note]:
    if defaults := {name: value for name, value in values.items() if getattr(settings, name) is None}:
        yield assumption("defaults", f"Defaults: {as_list(defaults)}")


def first_fixes(
    request: Asked, ladders: Iterable[Iterable[Change]], solve: Callable[[Asked], BasePrediction | None]
) -> tuple[Fix, ...]:
    """Offer the first step of each ladder that `solve` has an answer for, the least costly first."""
    offers = {}
    for ladder in ladders:
        for step in ladder:
            try:
                prediction = solve(request.changed(**step.values))
            except InputError:  # the change does not go with another flag
                continue
            if prediction:
                offers[as_flags(step.values)] = offer_of([step], as_flags(step.values), prediction)
                break
    return ranked(list(offers.values()))


def fewest_of_each(
    request: Asked,
    counts: Callable[[Card], Iterable[int]],
    solve: Callable[[Asked], tuple[BasePrediction, str] | None],
) -> list[tuple[Asked, HardwareOption]]:
    """Find the fewest of each card that do the job, smallest first. `solve` gives a prediction and its flags."""
    found = []
    for card in catalogue():
        for count in counts(card):
            sized = request.changed(on=f"{count}x{card.id}" if count > 1 else card.id)
            try:
                solved = solve(sized)
            except InputError:  # the flags do not go with these cards
                continue
            if solved:
                prediction, flags = solved
                option = HardwareOption(
                    on=sized.hardware.on or "",
                    count=count,
                    capacity_bytes=sized.cluster.main.capacity_bytes,
                    peak_bytes=prediction.peak_bytes,
                    tokens_per_second=prediction.tokens_per_second,
                    flags=flags,
                )
                found.append((sized, option))
                break
    return sorted(found, key=lambda pair: (pair[1].count, pair[1].capacity_bytes, -(pair[1].tokens_per_second or 0)))
