"""Live ranks: found in /proc, or by the files that their probes keep in a shared folder."""
