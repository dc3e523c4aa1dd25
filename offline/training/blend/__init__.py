"""Fitting of the blend: the weight of each signal in users' lists."""
