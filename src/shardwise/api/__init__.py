"""Defines the public functions. They join the layers, and import torch only when called."""
