"""Checks shardwise on a real GPU. `python scripts/dev.py gpu` runs this package; docs/gpu-checks.md describes it."""
