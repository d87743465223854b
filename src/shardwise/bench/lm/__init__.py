"""A pipelined language model on WikiText-2."""
