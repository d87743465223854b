"""Statistics that say whether a measurement regressed."""
