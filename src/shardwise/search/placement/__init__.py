"""This package searches for the best device map."""
