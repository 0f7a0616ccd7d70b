"""What `inspect` prints: text for a terminal, JSON, or one HTML file."""
