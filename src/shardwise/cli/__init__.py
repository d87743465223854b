"""The command: flags to records, and records to output."""
