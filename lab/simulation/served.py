"""Serves nodes' answers over HTTP, each on a loopback port of its own, cheaply enough for thousands."""

import asyncio
import resource
import threading
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit


class Request(NamedTuple):
    query: dict
    headers: dict
    path: str


def response(body, status="200 OK", connection="close"):
    head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nConnection: {connection}\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def daemon_of(node):
    """Of a simulated node."""

    async def answer(request, writer):
        writer.write(response(node.evidence(*request.query.get("job", ()))))

    return answer


def always(data):
    async def answer(_, writer):
        writer.write(data)

    return answer


@contextmanager
def served(answers, *, keep_alive=False):
    """Each answer is a coroutine function of a request and a stream writer. Gives their addresses."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    loop = asyncio.new_event_loop()

    def handler(answer):
        async def handle(reader, writer):
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                while True:
                    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
                    url, headers = urlsplit(first.split()[1]), dict(line.split(": ", 1) for line in lines)
                    await answer(Request(parse_qs(url.query), headers, url.path), writer)
                    await writer.drain()
                    if not keep_alive:
                        break
            writer.close()

        return handle

    async def stop():
        for server in servers:
            server.close()
        talks = asyncio.all_tasks() - {asyncio.current_task()}
        for talk in talks:
            talk.cancel()
        await asyncio.gather(*talks, return_exceptions=True)

    servers = [loop.run_until_complete(asyncio.start_server(handler(each), "127.0.0.1", 0)) for each in answers]
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield [f"127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
