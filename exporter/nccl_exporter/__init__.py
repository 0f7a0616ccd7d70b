"""Finds the rank that hangs a GPU training job, and tells Prometheus."""

__version__ = "0.1.0"
