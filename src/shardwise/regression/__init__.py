"""This package holds the statistics that say whether a measurement regressed."""
