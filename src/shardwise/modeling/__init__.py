"""This package builds, adapts and inspects transformers' modules."""
