"""This package simulates torch's operations, autograd and allocator on tensors that are only sizes."""
