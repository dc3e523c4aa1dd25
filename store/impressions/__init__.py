"""Users' impression logs: their binary format and their storage in Redis."""
