"""Each module reads or writes one file format."""
