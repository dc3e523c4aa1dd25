"""The model's parts and files, and the current catalogue."""
