"""Simulated TP x PP x DP jobs, seen through the exporter's real state, verdict and exposition code.

schedule   the order of a step's operations, and where every rank ends up when some stop
node       one exporter, without its sources
job        a job on several such nodes, and the faults that can befall it
fleet      serves a job's nodes to a real Prometheus, in real time
served     serves their /evidence to a real `inspect`
incidents  seeded incidents
aftermath  the dumps and logs that a stalled job leaves
replay     runs their scrapes through the shipped rules, in simulated time
"""
