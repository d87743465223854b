"""Wraps the private torch APIs that this layer uses. Tried with torch 2.11 and 2.13."""


def allocator_settings() -> str:
    """Return the settings that the caching allocator was last given. torch 2.11 does not tell."""
    import torch

    return str(getattr(torch._C, "_accelerator_getAllocatorSettings", str)())


def set_allocator_settings(settings: str) -> None:
    import torch

    torch._C._accelerator_setAllocatorSettings(settings)
