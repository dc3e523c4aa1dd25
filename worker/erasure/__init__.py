"""Erasure of users' data, including events whose timestamps come from skewed clocks."""
