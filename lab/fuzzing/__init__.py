"""The larger targets of `make fuzz`, and the edits of JSON that they share. benchmarks/fuzz_targets.py lists all."""
