"""The storage layer: histories, the catalogue, impressions and lists in Redis."""
