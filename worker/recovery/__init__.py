"""Replays the changelog into Redis, after data loss and periodically."""
