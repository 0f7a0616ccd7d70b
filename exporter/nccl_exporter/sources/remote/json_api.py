"""Asks Prometheus or Alertmanager. Whatever goes wrong is an InputError of one line, with no password in it."""

import asyncio
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

from nccl_exporter import limits
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.client import Client, describe_error, describe_status

_T = TypeVar("_T")


class JsonApi:
    def __init__(self, program: str, url: str, client: Client, timeout: float) -> None:
        try:
            self._url = URL(url if "://" in url else f"{client.scheme}://{url}")
        except ValueError:
            raise InputError(f"--{program.lower()} is not a URL, such as http://{program.lower()}:PORT") from None
        self._program, self._client, self._timeout = program, client, timeout

    async def get(self, route: str, kind: type[_T], **parameters: str) -> _T:
        url, name = self._url.with_query(None) / route, self._client.server_name
        body = bytearray()
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._client.session() as session,
                session.get(url, params=parameters, allow_redirects=False, server_hostname=name) as response,
            ):
                if response.status != 200:
                    raise self.refusal(describe_status(response.status))
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > limits.PROMETHEUS_ANSWER_BYTES:
                        raise self.refusal("its answer has no end")
            return msgspec.json.decode(body, type=kind)
        except TimeoutError:
            raise self.refusal(f"no answer within {self._timeout:g} s") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self.refusal(f"its answer is not {self._program}'s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise self.refusal(describe_error(error)) from None

    def refusal(self, reason: str) -> InputError:
        shown = self._url.with_user(None) if self._url.absolute else self._url
        return InputError(f"cannot ask the {self._program} at {shown}: {reason}")
