"""The chart's token, for whoever may read it with kubectl."""

import base64
import subprocess
from contextlib import suppress

from nccl_exporter.tokens import Token, parse_token

_GET = ("kubectl", "get", "secrets", "--selector=nccl-exporter/token=true", "--output=jsonpath={.items[*].data.token}")
# Anyone may label a Secret of their own, so the usual namespace comes first.
_PLACES = ("--namespace=nccl-exporter", "--all-namespaces")
_SECONDS = 10


def cluster_tokens() -> list[Token]:
    for place in _PLACES:
        with suppress(OSError, ValueError, subprocess.TimeoutExpired):
            done = subprocess.run([*_GET, place], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
            if found := [parse_token(base64.b64decode(each), "a Secret") for each in done.stdout.split()]:
                return found
    return []
