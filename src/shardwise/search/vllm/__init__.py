"""Chooses the split, the replicas, the token budget and the load for vLLM."""
