"""This package searches for the fastest training layout that fits."""
