"""Names the GPU architectures. A card's architecture decides which kernels it runs."""

from typing import Literal, cast

Architecture = Literal[
    "volta",
    "turing",
    "ampere",
    "ada",
    "hopper",
    "blackwell",
    "blackwell-rtx",  # GeForce, workstation cards and the GB10
    "cdna",  # AMD Instinct
    "rdna2",  # Radeon RX 6000, which has no matrix units
    "rdna3",  # Radeon RX 7000, and Strix Halo's RDNA 3.5
    "rdna4",
    "apple",
    "other",
]
# What a pass runs on: a CPU, a GPU of a known architecture, or "gpu", which is taken to have today's kernels.
Target = Literal["cpu", "gpu"] | Architecture
Vendor = Literal["nvidia", "amd", "apple"]

# NVIDIA's compute capability, times ten. Ampere's smaller chips have 8.6, and the same kernels.
CAPABILITY: dict[Target, int] = {
    "volta": 70,
    "turing": 75,
    "ampere": 80,
    "ada": 89,
    "hopper": 90,
    "blackwell": 100,
    "blackwell-rtx": 120,
}
VENDOR: dict[Target, Vendor] = {
    **dict.fromkeys(CAPABILITY, "nvidia"),
    "cdna": "amd",
    "rdna2": "amd",
    "rdna3": "amd",
    "rdna4": "amd",
    "apple": "apple",
}


def architecture_of(major: int, minor: int) -> Architecture | None:
    """Return the architecture of an NVIDIA GPU of this compute capability, or None for one older than Volta."""
    reached = [architecture for architecture, first in CAPABILITY.items() if 10 * major + minor >= first]
    return cast(Architecture, reached[-1]) if reached else None
