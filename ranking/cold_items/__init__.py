"""Content-based scoring of cold items, which have no ratings."""
