"""Predicts the memory and the speed of llama.cpp."""
