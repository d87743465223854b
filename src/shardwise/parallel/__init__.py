"""Each module holds one way of splitting a model over the ranks of a mesh."""
