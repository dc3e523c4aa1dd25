"""The worker process: Faust agents, background list refresh, metrics and the HTTP API."""
