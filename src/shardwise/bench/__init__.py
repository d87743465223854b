"""The language-model and tensor-parallel benchmarks."""
