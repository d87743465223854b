"""This package holds all that is known of model families: config keys, layer structure, module names and presets."""
