"""Impressions in the worker: adapters for ranking and metrics, and experiment results."""
