"""The parts of `speed.py`: a module for each family and interface, and what they share."""
