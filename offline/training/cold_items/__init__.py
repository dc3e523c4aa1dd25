"""Training of the rankers for cold items, which have no ratings."""
