"""Runs a model's layers so that they keep less for the backward pass. Their classes and weights stay their own."""
