"""Parsing of input files and data frames. The entry point is `dataset_reader.read_dataset`."""
