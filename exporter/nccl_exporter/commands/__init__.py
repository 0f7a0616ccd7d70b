"""One module per command. Wiring only."""
