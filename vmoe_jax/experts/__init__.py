"""Moves routed tokens to their experts, runs the experts, and brings the results back."""
