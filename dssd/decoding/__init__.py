"""One request: its options, its caches, the round, and the stream of rounds."""
