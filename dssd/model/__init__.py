"""Reading a checkpoint, and the one forward pass."""
