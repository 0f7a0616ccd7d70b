"""The messages that are recognised: one table of rules for each program that prints them.

    fault("retrained ", Cause.NETWORK_ERROR, Role.WITNESS, "port {port} flapped", then=r"port (?P<port>[0-9]{1,3})")

The literal is plain text that ordinary logs seldom hold. `then` must match right after it. Bound every repeat, and use
a lookahead for text that other rows need, since they do not see what it consumes. The summary can reach a page, so it
holds your own words and narrow fields, never free text. Only the role ORIGIN can get the printer named: if in doubt,
choose another. If healthy jobs print something like the message, add that to lab/log_messages.py under "none".
`milestone` makes a row for a sign of life, and `exited` one for a worker's end.
"""

from nccl_exporter.parsers.patterns import (
    cuda,
    gloo,
    host,
    kernels,
    launchers,
    nccl,
    python,
    servers,
    store,
    trainers,
    watchdog,
    xla,
)

_TABLES = watchdog, nccl, cuda, kernels, gloo, store, xla, launchers, servers, host, trainers, python
RULES = tuple(rule for table in _TABLES for rule in table.RULES)
