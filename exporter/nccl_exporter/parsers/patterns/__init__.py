"""The messages that are recognised: one table of rules for each program that prints them."""

from nccl_exporter.parsers.patterns import cuda, gloo, host, launchers, nccl, python, store, trainers, watchdog

RULES = tuple(
    rule for table in (watchdog, nccl, cuda, gloo, store, launchers, host, trainers, python) for rule in table.RULES
)
