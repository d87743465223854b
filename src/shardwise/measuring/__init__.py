"""This package runs a job on random weights, and measures its memory and speed."""
