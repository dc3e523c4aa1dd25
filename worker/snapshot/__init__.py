"""The snapshot that lists are ranked from: model, catalogue, list rules and live signals, and its loader."""
