"""This package streams the experts that a router picks, and keeps the most used."""
