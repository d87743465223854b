"""Starts ranks; builds, splits and shards a model; runs one training step."""
