"""Each module writes a plan as the files of one other tool."""
