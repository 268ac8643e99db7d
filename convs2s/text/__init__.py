"""Between raw text and token ids."""
