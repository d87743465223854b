"""This package streams weights from RAM or disk while a model runs."""
