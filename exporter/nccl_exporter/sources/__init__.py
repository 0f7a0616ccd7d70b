"""One module per thing watched. Sources do the input; each runs in its own thread and fails alone."""
