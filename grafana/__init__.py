"""Generates the dashboards in `dashboards/`. Run `python -m grafana` after a change."""
