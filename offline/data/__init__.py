"""The in-memory training dataset, with its aggregations and train/test splits."""
