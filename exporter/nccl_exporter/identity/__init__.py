"""From an origin (a file, a process, a pod) to its job and rank. Pure."""
