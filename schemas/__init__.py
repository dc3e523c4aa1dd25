"""What users rely on: events, settings, limits, and the keys and values in Redis."""
