"""Cheap guesses at the next tokens, and the planner that merges them into one tree."""
