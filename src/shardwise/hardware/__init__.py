"""The device catalogue, `--on` parsing, detection and calibration files."""
