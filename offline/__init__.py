"""Batch processing: input files, datasets, model training and evaluation."""
