"""The running exporter: source threads feed one queue, and one thread owns the state."""
