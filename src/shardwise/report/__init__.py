"""Renders records for the terminal and as HTML. Computes nothing."""
