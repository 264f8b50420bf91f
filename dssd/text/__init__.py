"""Text to ids and ids to text. Nothing here imports torch."""
