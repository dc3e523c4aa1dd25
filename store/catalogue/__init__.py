"""Streamed item records, and their storage in Redis."""
