"""Turns this node's state into rank states and evidence, and its stalls into incidents. `blame` names the ranks."""
