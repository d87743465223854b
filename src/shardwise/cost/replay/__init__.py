"""Runs a model's operations on tensors that are only sizes, to learn what is alive when, and which kernels run.

The code here follows transformers' and torch's own, variable for variable: a stand-in tensor is freed when its last
Python reference goes, exactly as a real one is. So the order of statements, and which names are rebound, matter.
"""
