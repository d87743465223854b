"""Loads a model to a placement, streams what is not resident, and generates."""
