"""This package holds the device catalogue, parses `--on`, detects this machine and reads calibration files."""
