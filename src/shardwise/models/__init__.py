"""Everything known about model families: config keys, layer structure, module names and presets."""
