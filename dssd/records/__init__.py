"""A run's record, and its saved form. Nothing here needs a model."""
