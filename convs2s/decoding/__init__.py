"""Greedy search, beam search and sampling, with the semantics of fairseq 0.12."""
