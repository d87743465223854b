"""This package predicts by running the real model on hollow tensors, which have shapes and take no memory."""
