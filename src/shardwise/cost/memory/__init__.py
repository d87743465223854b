"""This package predicts peak memory: model state, activations, FSDP's buffers, the KV cache and offloading."""
