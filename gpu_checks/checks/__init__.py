"""Each module is one check, which runs in a process of its own and records its findings as it goes."""
