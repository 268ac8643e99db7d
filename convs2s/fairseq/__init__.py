"""Imports the `fconv` checkpoints of fairseq."""
