"""What event types say about the objective: for a user's own items, for history weights and for each item."""
