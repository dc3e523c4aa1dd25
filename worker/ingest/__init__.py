"""The Faust agents, which decode each fetch of rating or item events and apply it to Redis."""
