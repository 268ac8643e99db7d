"""Reads labelled images, and turns them into batches."""
