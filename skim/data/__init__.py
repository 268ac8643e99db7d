"""Labelled text: reading it, turning it into tokens, and batching them."""
