"""One module for each group of related families. See `shardwise.models.registry`."""
