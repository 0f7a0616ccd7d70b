"""How `inspect` finds a job's nodes and asks them. The daemon imports none of this."""
