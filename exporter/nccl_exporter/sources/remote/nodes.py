"""Asks nodes for their evidence, all at once. Whatever is wrong with a node only puts it out of sight."""

import asyncio
import resource
import time
from collections.abc import Callable, Sequence
from functools import partial

import aiohttp
import msgspec

from nccl_exporter import limits
from nccl_exporter.inspection.clocks import Timed, on_one_clock
from nccl_exporter.inspection.formats import EVIDENCE_VERSION, NodeEvidence, UnseenNode, Versioned
from nccl_exporter.inspection.wire import decode_node
from nccl_exporter.limits import KIB
from nccl_exporter.sources.remote.client import Client, Response, describe_error, describe_status
from nccl_exporter.sources.remote.targets import Target
from nccl_exporter.tokens import CHALLENGE_HEADER, proof_header

_MOST_AT_ONCE = 1024
_SPARE_DESCRIPTORS = 128
_USUAL_BYTES = 128 * KIB
# A rank waits only after 10 s without progress, so views that are closer than that are of the same stall.
_OLDEST_LOOK = 8.0
_STATUSES = {
    403: "it refuses; its daemon may run with --no-web.evidence",
    404: "it has no /evidence; upgrade its daemon",
    503: "its daemon has stopped working",
}
_NOT_EVIDENCE = "its answer is not nccl-exporter's evidence"


class Unseen(Exception):
    """The message says why the node is out of sight."""


class NodeAsker:
    def __init__(self, client: Client, timeout: float, advance: Callable[[], None] = lambda: None) -> None:
        """`timeout` is for each node, from its connection to the end of its answer."""
        self._client, self._timeout, self._advance = client, timeout, advance
        self._bytes_held = 0

    async def ask(self, targets: Sequence[Target], job: str | None) -> tuple[list[NodeEvidence], list[UnseenNode]]:
        turns = asyncio.Semaphore(_nodes_at_once(max((len(target.urls) for target in targets), default=1)))

        async def ask_in_turn(target: Target) -> list[Timed] | UnseenNode:
            async with turns:
                answer = await self._ask_node(session, target, job)
            self._advance()
            return answer

        async with self._client.session() as session:
            answers = await asyncio.gather(*map(ask_in_turn, targets))
        seen = [each for answer in answers if isinstance(answer, list) for each in answer]
        return on_one_clock(seen), [answer for answer in answers if isinstance(answer, UnseenNode)]

    async def _ask_node(
        self, session: aiohttp.ClientSession, target: Target, job: str | None
    ) -> list[Timed] | UnseenNode:
        """Of a node's several addresses, one that has the job, with its stacks, is enough."""
        tries = [asyncio.create_task(self._ask_url(session, url, job)) for url in target.urls]
        try:
            for done in asyncio.as_completed(tries):
                answer = await done
                if job and isinstance(answer, Timed) and _is_whole(answer.answer):
                    return [answer]
        finally:
            for each in tries:
                each.cancel()
        answers = [each.result() for each in tries]
        # Most of the addresses are guesses, so a refused connection is the least telling.
        reasons = sorted((each for each in answers if isinstance(each, str)), key=lambda each: "listens" in each)
        seen = [each for each in answers if isinstance(each, Timed)]
        return seen or UnseenNode(target.name, next(iter(reasons), "Prometheus no longer has an address for it"))

    async def _ask_url(self, session: aiohttp.ClientSession, url: str, job: str | None) -> Timed | str:
        """Returns the reason, where there is no evidence."""
        get = partial(
            session.get,
            f"{url}/evidence",
            params={"job": job} if job else None,
            allow_redirects=False,
            server_hostname=self._client.server_name if url.startswith("https") else None,
        )
        try:
            async with asyncio.timeout(self._timeout):
                asked = time.monotonic()
                async with get() as response:
                    if not (proofs := self._proofs_for(response)):
                        return await self._evidence_in(response, asked)
                asked = time.monotonic()
                async with get(headers=proofs) as response:
                    return await self._evidence_in(response, asked)
        except Unseen as unseen:
            return str(unseen)
        except TimeoutError:
            return f"no whole answer within {self._timeout:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return describe_error(error)

    def _proofs_for(self, response: aiohttp.ClientResponse) -> dict[str, str]:
        challenge = response.headers.get(CHALLENGE_HEADER)
        if challenge and self._client.tokens and isinstance(response, Response) and response.peer:
            return proof_header(self._client.tokens, challenge, *response.peer)
        return {}

    async def _evidence_in(self, response: aiohttp.ClientResponse, asked: float) -> Timed:
        if response.status != 200:
            raise Unseen(_STATUSES.get(response.status) or describe_status(response.status))
        received = time.monotonic()
        return Timed(decode_evidence(await self._read(response)), asked, received)

    async def _read(self, response: aiohttp.ClientResponse) -> bytearray:
        body = bytearray()
        try:
            async for chunk in response.content.iter_any():
                body += chunk
                self._bytes_held += len(chunk)
                is_crowding = self._bytes_held > limits.EVIDENCE_BYTES_AT_ONCE and len(body) > _USUAL_BYTES
                if is_crowding or len(body) > limits.EVIDENCE_BYTES:
                    raise Unseen("its answer is too long")
            return body
        finally:
            self._bytes_held -= len(body)


def _is_whole(answer: NodeEvidence) -> bool:
    return not answer.is_limited and any(job.evidence.ranks for job in answer.jobs)


def decode_evidence(body: bytes | bytearray) -> NodeEvidence:
    try:
        if (version := msgspec.json.decode(body, type=Versioned).schema_version) != EVIDENCE_VERSION:
            raise Unseen(f"its evidence is of version {version}; upgrade this nccl-exporter")
        answer = decode_node(body)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise Unseen(_NOT_EVIDENCE) from None
    if answer.age > _OLDEST_LOOK:
        raise Unseen(f"its daemon's last look is over {_OLDEST_LOOK:g} s old")
    # Such a rank would pass for a restart of the job, and put every other node in the past.
    if any(rank.started > answer.time + _OLDEST_LOOK for job in answer.jobs for rank in job.evidence.ranks):
        raise Unseen("a rank there started in the future; its clock may have been set back")
    return answer


def _nodes_at_once(urls_each: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = max(soft, min(_MOST_AT_ONCE * urls_each + _SPARE_DESCRIPTORS, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(min((allowed - _SPARE_DESCRIPTORS) // max(urls_each, 1), _MOST_AT_ONCE), 1)
