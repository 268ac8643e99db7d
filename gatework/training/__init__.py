"""The one training loop, with its state, its optimizer and its reports."""
