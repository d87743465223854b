"""This package predicts the memory, FLOPs and time of a model under a workload and a split."""
