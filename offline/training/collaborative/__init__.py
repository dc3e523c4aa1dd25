"""Collaborative signals learned from ratings: item neighbours, factors and embeddings."""
