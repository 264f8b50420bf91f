"""A drafter cheaply proposes the next tokens. Its drafts form a tree, which one pass verifies."""
