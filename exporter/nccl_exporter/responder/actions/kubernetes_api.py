"""The API server, reached with the service account of the responder's own pod."""

import asyncio
import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

from nccl_exporter.responder.actions.plan import Refused, SchedulerError
from nccl_exporter.sources.kubernetes.objects import OwnerReference
from nccl_exporter.sources.kubernetes.source import SERVICE_ACCOUNT
from nccl_exporter.sources.remote.client import Client, describe_error

_T = TypeVar("_T")
_ANSWER_SECONDS = 10


class _Status(msgspec.Struct):
    message: str = ""


class KubernetesApi:
    def __init__(self, account: Path = Path(SERVICE_ACCOUNT), environ: Mapping[str, str] = os.environ) -> None:
        try:
            host, port = environ["KUBERNETES_SERVICE_HOST"], int(environ.get("KUBERNETES_SERVICE_PORT", "443"))
            self.own_namespace = (account / "namespace").read_text().strip()
        except (KeyError, OSError, ValueError):
            raise SchedulerError("actions on Kubernetes need a pod with a service account") from None
        self._account, self._url = account, URL.build(scheme="https", host=host, port=port)

    async def get(self, kind: type[_T], *path: str) -> _T:
        return await self._get(kind, ("api", "v1", *path))

    async def get_owner(self, kind: type[_T], namespace: str, owner: OwnerReference) -> _T:
        group = owner.api_version.split("/")
        return await self._get(kind, ("apis", *group, "namespaces", namespace, f"{owner.kind.lower()}s", owner.name))

    async def _get(self, kind: type[_T], path: tuple[str, ...]) -> _T:
        status, body = await self._request("GET", path)
        if status == 404:
            raise Refused(f"Kubernetes has no {'/'.join(path[-2:])}")
        try:
            return msgspec.json.decode(_checked(status, body), type=kind)
        except msgspec.DecodeError:
            raise SchedulerError("the API server's answer is not what was asked for") from None

    async def change(self, method: str, document: Mapping[str, object], *path: str) -> str:
        _checked(*await self._request(method, ("api", "v1", *path), document))
        return ""

    async def _request(self, method: str, path: tuple[str, ...], document: object = None) -> tuple[int, bytes]:
        if any(part in ("", ".", "..") or "/" in part for part in path):
            raise SchedulerError("a name in the evidence is not one that Kubernetes gives")
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        try:
            # Both are read for each request, because the kubelet rotates them.
            token = (self._account / "token").read_text().strip()
            tls = ssl.create_default_context(cafile=self._account / "ca.crt")
            client = Client(tls=tls, headers={"Authorization": f"Bearer {token}", "Content-Type": kind})
            data = None if document is None else msgspec.json.encode(document)
            async with (
                asyncio.timeout(_ANSWER_SECONDS),
                client.session() as session,
                session.request(method, self._url.joinpath(*path), data=data, allow_redirects=False) as response,
            ):
                return response.status, await response.read()
        except TimeoutError:
            raise SchedulerError(f"the API server gave no answer in {_ANSWER_SECONDS} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise SchedulerError(f"the API server: {describe_error(error)}") from None


def _checked(status: int, body: bytes) -> bytes:
    if status < 300:
        return body
    try:
        message = msgspec.json.decode(body, type=_Status).message
    except (msgspec.DecodeError, UnicodeError):
        message = ""
    raise SchedulerError(f"the API server answered {status}: {message}")
