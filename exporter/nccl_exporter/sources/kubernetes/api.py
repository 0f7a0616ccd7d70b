"""Lists and watches one node's pods with the pod's service account. The official client would cost 21 MiB."""

import http.client
import random
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlencode

import msgspec

from nccl_exporter import limits
from nccl_exporter.sources.kubernetes.objects import ApiOwner, ApiPod, OwnerSpec, PodList
from nccl_exporter.text import printable

OWNER_KINDS = {"Job": ("batch", "jobs"), "StatefulSet": ("apps", "statefulsets")}

_ANSWER_SECONDS = 15
_WATCH_SECONDS = (300, 600)  # spread out, so that the nodes of a cluster do not reconnect together
# A quiet watch and a dead peer look alike; with these the kernel tells them apart within 30 s.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 15, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}
_ADVICE = {
    401: "the service account's token was refused",
    403: "the service account needs a ClusterRole that lets it list and watch pods",
}


class ApiError(Exception):
    """`status` is the server's code, or None where no answer that we understand came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(printable(message, 400))
        self.status = status


class _Status(msgspec.Struct):
    code: int = 500
    message: str = ""


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class PodApi:
    def __init__(self, host: str, port: int, account: Path, node: str) -> None:
        self._host, self._port, self._account, self._node = host, port, account, node
        self._socket: socket.socket | None = None

    def list(self, not_older_than: str) -> PodList:
        """Served from the API server's cache, which has an index by node. "0" takes any version."""
        with self._get(self._pods(resourceVersion=not_older_than, resourceVersionMatch="NotOlderThan")) as response:
            body = response.read(limits.POD_LIST_BYTES + 1)
            if len(body) > limits.POD_LIST_BYTES:
                raise ApiError(f"the list of this node's pods is over {limits.POD_LIST_BYTES // limits.MIB} MiB")
            return msgspec.json.decode(body, type=PodList)

    def watch(self, version: str) -> Iterator[tuple[str, ApiPod | None]]:
        """Yield ("OPEN", None), then each change after `version` until the server ends the watch."""
        seconds = random.randint(*_WATCH_SECONDS)
        path = self._pods(watch=1, resourceVersion=version, allowWatchBookmarks="true", timeoutSeconds=seconds)
        with self._get(path) as response:
            if self._socket:
                self._socket.settimeout(seconds + _ANSWER_SECONDS)
            yield "OPEN", None
            while line := response.readline(limits.POD_LIST_BYTES):
                event = msgspec.json.decode(line, type=_WatchEvent)
                if event.type == "ERROR":
                    status = msgspec.json.decode(event.object, type=_Status)
                    raise ApiError(f"the API server ended the watch: {status.message}", status.code)
                yield event.type, msgspec.json.decode(event.object, type=ApiPod)

    def owner(self, kind: str, namespace: str, name: str) -> OwnerSpec:
        group, plural = OWNER_KINDS[kind]
        with self._get(f"/apis/{group}/v1/namespaces/{quote(namespace, '')}/{plural}/{quote(name, '')}") as response:
            return msgspec.json.decode(response.read(limits.POD_LIST_BYTES), type=ApiOwner).spec

    def interrupt(self) -> None:
        """Wake the thread that is blocked in a request."""
        if open_socket := self._socket:
            with suppress(OSError):
                # SSLSocket's own shutdown would drop the TLS state from under the reader.
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)

    def _pods(self, **query: str | int) -> str:
        return "/api/v1/pods?" + urlencode({"fieldSelector": f"spec.nodeName={self._node}", **query})

    @contextmanager
    def _get(self, path: str) -> Iterator[http.client.HTTPResponse]:
        try:
            # Both are read for each request, because the kubelet rotates them.
            token = (self._account / "token").read_text().strip()
            context = ssl.create_default_context(cafile=self._account / "ca.crt")
        except (OSError, ValueError) as error:
            raise ApiError(f"cannot read the service account in {self._account}: {error}") from error
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/json", "User-Agent": "nccl-exporter"}
        connection = http.client.HTTPSConnection(self._host, self._port, timeout=_ANSWER_SECONDS, context=context)
        try:
            connection.connect()
            self._socket = connection.sock
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                connection.sock.setsockopt(socket.IPPROTO_TCP, option, value)
            connection.request("GET", path, headers=headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    advice = _ADVICE.get(response.status, response.reason)
                    raise ApiError(f"the API server answered {response.status}: {advice}", response.status)
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise ApiError(f"cannot reach the API server at {self._host}:{self._port}: {error}") from error
        except msgspec.DecodeError as error:
            raise ApiError(f"the API server's answer is cut short or is not about pods: {error}") from error
        finally:
            self._socket = None
            connection.close()
