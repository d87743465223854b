"""This package merges LoRA adapters into their base."""
