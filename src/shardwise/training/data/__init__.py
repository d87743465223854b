"""This package turns the data that a user names into samples of token ids."""
