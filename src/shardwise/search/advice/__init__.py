"""This package adds to a prediction what would fit, how much room is left, and its notes."""
