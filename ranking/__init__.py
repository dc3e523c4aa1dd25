"""Ranking algorithms and the model format. Independent of Kafka and Redis."""
