"""Names the GPU architectures. A card's architecture decides which kernels it runs."""

from typing import Literal

Architecture = Literal["volta", "turing", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna", "other"]
# What a pass runs on: a CPU, a GPU of a known architecture, or "gpu", which is taken to have today's kernels.
Target = Literal["cpu", "gpu"] | Architecture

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
