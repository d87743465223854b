"""Reads other tools' job files as settings, and says changes of settings in their keys. Each tool has a module."""
