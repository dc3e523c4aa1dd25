"""Learning what event types and baskets say about the objective."""
