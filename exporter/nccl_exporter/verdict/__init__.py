"""Cause, suspects and evidence, drawn from the state. Pure."""
