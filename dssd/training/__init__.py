"""Builds a pack: the model writes a corpus, and the exit head learns from it."""
