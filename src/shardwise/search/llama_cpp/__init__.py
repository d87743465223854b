"""Chooses the placement, the micro-batch and the quant for llama.cpp."""
