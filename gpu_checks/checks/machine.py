"""Records the hardware and the versions, and holds detection and the catalogue to what CUDA says."""

import sys

import torch

import shardwise
from gpu_checks import card
from gpu_checks.findings import finding, record
from shardwise.hardware.catalogue import card_by_id
from shardwise.meter.machine import describe_machine

CATALOGUE_TOLERANCE = 0.01  # drivers differ by this much in what they keep


def main() -> None:
    found = shardwise.detect_hardware()
    if not (card.REHEARSING or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU here; --rehearse runs the checks on the CPU")
    gpus = [] if card.REHEARSING else [torch.cuda.get_device_properties(index) for index in range(card.count())]
    machine = describe_machine([f"cuda:{index}" for index in range(len(gpus))] or ["cpu"]).to_dict()
    versions = machine.pop("versions")
    if gpus:
        versions |= {"cudnn": torch.backends.cudnn.version(), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    record("hardware", "measured", **machine, detected=found.to_dict())
    record("versions", "measured", **versions)
    with finding("detection finds CUDA's devices") as figures:
        figures["on"] = found.on
        assert [gpu.name for gpu in found.gpus if gpu.runnable] == [gpu.name for gpu in gpus]
    if gpus and (entry := card_by_id(found.gpus[0].id)):
        with finding("the catalogue promises no more memory than there is") as figures:
            figures |= {"total_bytes": gpus[0].total_memory, "catalogue_bytes": entry.memory_bytes}
            assert entry.memory_bytes <= gpus[0].total_memory * (1 + CATALOGUE_TOLERANCE)


if __name__ == "__main__":
    main()
