"""Business rules between scoring and truncation: filters, boosts, pins, diversity caps and new-item quotas."""
