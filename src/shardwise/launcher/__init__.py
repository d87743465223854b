"""This package starts ranks, watches them and reports the first failure."""
