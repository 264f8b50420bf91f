"""Which drafts a pass should verify: what each is worth, and what a row costs."""
