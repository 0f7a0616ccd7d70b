"""The metric catalogue, and the samples that a snapshot gives for it."""
