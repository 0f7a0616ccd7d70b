"""`nccl-exporter status`: the live jobs and ranks, from the daemon or else from a short look of its own."""

import http.client
import logging
import sys
import time

import msgspec

from nccl_exporter.config import DEFAULT_ADDRESS, UsageError
from nccl_exporter.daemon.loop import StateLoop
from nccl_exporter.outputs.status import print_status
from nccl_exporter.outputs.summary import NodeSummary, summarise
from nccl_exporter.settings import Settings
from nccl_exporter.tokens import CHALLENGE_HEADER, proof_header, readable_tokens

# Long enough to tell a busy rank from a stuck one.
_LOOK_SECONDS = 6.0


def ask_daemon(settings: Settings) -> NodeSummary:
    """Raises OSError if no daemon answers."""
    host, port = settings.address
    connection = http.client.HTTPConnection("127.0.0.1" if host in ("", "0.0.0.0", "::") else host, port, timeout=5)
    try:
        connection.request("GET", "/status")
        peer, response = connection.sock.getpeername()[:2], connection.getresponse()
        body = response.read()
        if (challenge := response.getheader(CHALLENGE_HEADER)) and (tokens := readable_tokens(settings.token)):
            connection.request("GET", "/status", headers=proof_header(tokens, challenge, *peer))
            body = connection.getresponse().read()
        return msgspec.json.decode(body, type=NodeSummary)
    except (http.client.HTTPException, msgspec.DecodeError):
        raise OSError("what answers is not a working nccl-exporter on plain HTTP") from None
    finally:
        connection.close()


def look_around(settings: Settings, seconds: float) -> NodeSummary:
    """Run the daemon's own collectors for a moment, with this user's permissions."""
    logging.disable()
    loop = StateLoop(settings)
    started = time.monotonic()

    def has_seen_enough() -> bool:
        waited = time.monotonic() - started
        complete = len(loop.snapshot.health.collectors) == len(settings.collectors)
        is_unsettled = loop.snapshot.quiet_ranks or any(job.blindness for job in loop.snapshot.jobs)
        return waited > seconds or (waited > 1.5 and complete and not is_unsettled)

    loop.run(until=has_seen_enough, judges_every_tick=True)
    return summarise(loop.snapshot)


def run(settings: Settings, output: str) -> int:
    caveats = []
    try:
        summary = ask_daemon(settings)
    except OSError as error:
        host, port = settings.address
        problem = f"no answer from a daemon at {host}:{port} ({error.strerror or error})"
        if settings.address != DEFAULT_ADDRESS and not settings.web_config:
            raise UsageError(problem) from None
        caveats.append(f"{problem}, so this is a short look with no history")
        summary = look_around(settings, _LOOK_SECONDS)
    if output == "json":
        print(msgspec.json.encode(summary).decode())
        sys.stderr.writelines(f"nccl-exporter: {caveat}\n" for caveat in caveats)
    else:
        print_status(summary, caveats)
    return 0
