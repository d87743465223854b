"""Benchmarks a pipelined language model on WikiText-2."""
