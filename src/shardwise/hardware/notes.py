"""Says how much memory a device is taken to have, where its name leaves that open."""

from collections.abc import Iterator

from shardwise.hardware.catalogue import card_by_id
from shardwise.spec.hardware import Cluster
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.units import format_bytes


def memory_notes(cluster: Cluster) -> Iterator[Note]:
    for device in cluster.computing:
        card, share = card_by_id(device.id), format_bytes(device.capacity_bytes)
        if card and card.smaller_memory and device.capacity_bytes == card.listed_bytes:
            text = f"The {device.name} with {share}; the smaller one is {card.id}:{card.smaller_memory}"
            yield assumption("larger-card", text)
        if device.unified_bytes:
            whole = format_bytes(device.unified_bytes)
            text = f"The GPU of the {device.name} may take {share} of the {whole} that it shares with the CPU"
            yield assumption("unified-memory", text)
            if card and device.unified_bytes > card.listed_bytes:
                most = format_bytes(card.listed_bytes)
                yield warning("memory-not-sold", f"the {device.name} is listed with at most {most} of RAM, not {whole}")
