"""Puts what the catalogue and this machine's calibrations know into a cluster, which is all that `cost` reads."""

import math

from shardwise.hardware.calibration import load_calibration
from shardwise.hardware.catalogue import card_by_id
from shardwise.hardware.host import processor_name
from shardwise.spec.hardware import Cluster, Device

_USUAL_PCIE_BYTES_PER_S = 31e9  # PCIe 4.0 x16, for a card that is not in the catalogue


def with_known_rates(cluster: Cluster) -> Cluster:
    """Return the cluster with the facts that its devices lack. A plan keeps those that it was made with.

    A listed disk is this machine's only if the devices beside it are, so only then does it get the measured rate.
    """
    known = cluster.with_devices(lambda device: _on_host(_completed(device), cluster))
    is_here = known.count("disk") and all(device.calibration for device in known.computing)
    if not (is_here and (host := load_calibration(processor_name()))):
        return known
    return known.with_devices(
        lambda disk: disk.replace(read_bytes_per_s=disk.read_bytes_per_s or host.disk_bytes_per_s), "disk"
    )


def _completed(device: Device) -> Device:
    if device.kind == "gpu" and device.architecture is None and (card := card_by_id(device.id)):
        best, fp8, fp4 = (
            tflops and tflops * 1e12
            for tflops in (card.best_matmul_tflops, card.tflops.get("fp8"), card.tflops.get("fp4"))
        )
        device = device.replace(
            architecture=card.architecture, link=card.link, best_matmul_flops=best, fp8_flops=fp8, fp4_flops=fp4
        )
    if device.calibrated and device.calibration is None:
        device = device.replace(calibration=load_calibration(processor_name() if device.kind == "cpu" else device.name))
    return device


def _on_host(device: Device, cluster: Cluster) -> Device:
    """Apply `--ram-bandwidth` and `--pcie`. They replace the datasheet's rates, and those that were measured here."""
    ram, pcie = cluster.ram_bytes_per_s, cluster.pcie_bytes_per_s
    if device.kind == "disk" or not (ram or pcie):
        return device
    if device.kind == "cpu" or device.unified_bytes:  # it computes out of the RAM itself
        if not ram:
            return device
        sharing = cluster.count("cpu") if device.kind == "cpu" else 1
        copies = None if device.kind == "cpu" else ram / 2
        return device.replace(
            memory_bytes_per_s=ram / sharing, host_bytes_per_s=copies, calibrated=None, calibration=None
        )
    upload = min(pcie or device.host_bytes_per_s or _USUAL_PCIE_BYTES_PER_S, ram or math.inf)
    calibration = device.calibration
    if calibration and (pcie or upload != device.host_bytes_per_s):
        calibration = calibration.replace(host_bytes_per_s=None)
    if pcie and device.link in (None, "pcie"):
        device, calibration = (
            device.replace(link_bytes_per_s=pcie),
            calibration and calibration.replace(collectives=None),
        )
    return device.replace(host_bytes_per_s=upload, calibration=calibration)
