"""Reads GGUF files, and works out what one would hold for a config."""
