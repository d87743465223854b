"""Defines the data that a report page draws beyond a prediction's own figures."""

from shardwise.spec.prediction import Moment
from shardwise.spec.record import Record
from shardwise.spec.schedule import Slot


class FitMap(Record, frozen=True, kw_only=True):
    batches: tuple[int, ...]
    lengths: tuple[int, ...]
    shares: tuple[tuple[float, ...], ...]  # by batch, then length: the peak over what is usable, on the fullest device


class ChartData(Record, frozen=True, kw_only=True):
    """This record holds the data of a page's charts. Each field is empty where its chart does not apply."""

    timeline: tuple[Moment, ...] = ()
    fit_map: FitMap | None = None
    block_devices: tuple[str, ...] = ()  # the device of each block
    schedule: tuple[Slot, ...] = ()
