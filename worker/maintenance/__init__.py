"""Periodic jobs: the heartbeat, expiry, Redis monitoring and retirement of unused domains and lists."""
