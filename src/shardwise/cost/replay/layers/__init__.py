"""Each module replays one kind of layer."""
