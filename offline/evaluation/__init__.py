"""Evaluation of the rankers on held-out data. The entry point is `warmstart.offline.evaluation.run`."""
