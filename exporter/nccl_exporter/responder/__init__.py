"""`nccl-exporter respond`: keeps each incident, shows them, and acts on those that it is told to.

    webhook.py            takes the names of jobs from Alertmanager's JSON, and nothing else
    job_poller.py         looks at one job: its nodes through our own Prometheus, and then their evidence
    incident_updates.py   pure: what a look means for the job's incident
    recorder.py           looks at each job again and again until its incident is over, and stores what it learns
    store/                the SQLite database
    actions/              whether to act, and how on each scheduler
    pages/, metrics.py, web.py    what it serves

A webhook is only a hint that a job is worth a look. So one that comes twice, late, out of order or from a stranger
needs no handling of its own.
"""
