"""This package predicts time from the replay's lists of kernels. docs/time.md gives the method and its accuracy."""
