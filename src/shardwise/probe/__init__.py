"""Measures, traces and calibrates by running the real code."""
