"""Metrics, HTTP pages, incident records and terminal reports."""
