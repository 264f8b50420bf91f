"""`dssd bench`: DSSD, its plain decoding and its peers, taking turns on the same prompts."""
