"""The worker's Kafka access: batch consumption, checkpoints, the changelog, dead letters and topics."""
