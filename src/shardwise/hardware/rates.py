"""Puts what the catalogue and this machine's calibrations know into a cluster, which is all that `cost` reads."""

from shardwise.hardware.calibration import load_calibration
from shardwise.hardware.catalogue import card_by_id
from shardwise.hardware.host import processor_name
from shardwise.spec.hardware import Cluster, Device


def with_known_rates(cluster: Cluster) -> Cluster:
    """Return the cluster with the facts that its devices lack. A plan keeps those that it was made with.

    A listed disk is this machine's only if the devices beside it are, so only then does it get the measured rate.
    """
    cluster = cluster.replace(groups=tuple(group.replace(device=_completed(group.device)) for group in cluster.groups))
    if not (cluster.count("disk") and all(device.calibration for device in cluster.computing)):
        return cluster
    host = load_calibration(processor_name())
    groups = (
        group.replace(device=group.device.replace(read_bytes_per_s=host.disk_bytes_per_s))
        if host and group.device.kind == "disk" and not group.device.read_bytes_per_s
        else group
        for group in cluster.groups
    )
    return cluster.replace(groups=tuple(groups))


def _completed(device: Device) -> Device:
    if device.kind == "gpu" and device.architecture is None and (card := card_by_id(device.id)):
        best = card.best_matmul_tflops and card.best_matmul_tflops * 1e12
        device = device.replace(architecture=card.architecture, link=card.link, best_matmul_flops=best)
    if device.calibrated and device.calibration is None:
        device = device.replace(calibration=load_calibration(processor_name() if device.kind == "cpu" else device.name))
    return device
