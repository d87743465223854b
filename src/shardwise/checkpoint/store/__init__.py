"""This package keeps a run's steps on disk, whole and verified."""
