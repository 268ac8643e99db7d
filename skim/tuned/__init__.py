"""Inference on a CPU that runs the big cell only for the tokens that are read."""
