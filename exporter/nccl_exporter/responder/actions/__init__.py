"""Acting on an incident.

preconditions.py           pure: whether the evidence is good enough, for the job and for a node
slurm.py, kubernetes.py    ask the scheduler whether it agrees and the job has opted in, and plan the steps
actor.py                   waits for a second look, claims each step against the budgets, and takes it
"""
