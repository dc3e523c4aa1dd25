"""Signals derived from impressions: conversions, fatigue, conversion rates and experiment results."""
