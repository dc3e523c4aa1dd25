"""Sentence vectors, and the IVF index of items by content."""
