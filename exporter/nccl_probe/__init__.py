"""The probe that runs inside ranks. This folder is what goes on a job's PYTHONPATH."""
