"""Implements the language-model and tensor-parallel benchmarks."""
