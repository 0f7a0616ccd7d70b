"""How `inspect` and the responder find a job's nodes and ask them. The daemon imports none of this."""
