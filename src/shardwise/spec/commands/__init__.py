"""Each module holds what one command takes and answers."""
