"""This package says which splits are valid, which is best, and what to change when none fits."""
