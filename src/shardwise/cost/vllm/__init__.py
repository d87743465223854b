"""Predicts the memory, the latency and the throughput of vLLM."""
