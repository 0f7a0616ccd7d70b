"""Finds the rank that hangs a GPU training job, and tells Prometheus."""

__version__ = "0.2.0"
