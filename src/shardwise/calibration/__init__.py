"""This package measures this machine's rates for the time model."""
