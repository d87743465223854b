"""Each module describes one group of related families. See `shardwise.models.registry`."""
