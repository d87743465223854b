"""This package holds every rule of what can be described and what can be run."""

from shardwise.search.validity.layout import layout_problems, require_valid, tensor_problems, workload_problems
from shardwise.search.validity.problem import Problem

__all__ = ["Problem", "layout_problems", "require_valid", "tensor_problems", "workload_problems"]
