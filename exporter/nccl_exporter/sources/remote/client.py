"""An HTTP client, set up from a file in the format of a Prometheus scrape job."""

import base64
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import aiohttp
import msgspec
from aiohttp.connector import Connection
from msgspec import Struct

from nccl_exporter import __version__
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.tokens import Token


class _Tls(Struct, forbid_unknown_fields=True):
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    server_name: str = ""
    insecure_skip_verify: bool = False


class _BasicAuth(Struct, forbid_unknown_fields=True):
    username: str
    password: str = ""
    password_file: str = ""


class _Authorization(Struct, forbid_unknown_fields=True):
    type: str = "Bearer"
    credentials: str = ""
    credentials_file: str = ""


class _File(Struct, forbid_unknown_fields=True):
    scheme: Literal["http", "https"] | None = None
    tls_config: _Tls | None = None
    basic_auth: _BasicAuth | None = None
    authorization: _Authorization | None = None


class Response(aiohttp.ClientResponse):
    """It remembers the address that answered. A short answer has let go of its connection before it is read."""

    peer: tuple[str, int] | None = None

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        if connection.transport and (address := connection.transport.get_extra_info("peername")):
            self.peer = address[:2]
        return await super().start(connection)


@dataclass(frozen=True)
class Client:
    scheme: str = "http"  # for an address that names none
    tls: ssl.SSLContext | bool = True
    server_name: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    tokens: tuple[Token, ...] = ()  # never sent: a daemon that asks is given a proof of each

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=self.tls),
            headers={"User-Agent": f"nccl-exporter/{__version__}", "Accept-Encoding": "identity", **self.headers},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            response_class=Response,
        )


def load_client(path: str | None, tokens: Iterable[Token] = ()) -> Client:
    if not path:
        return Client(tokens=tuple(tokens))
    folder = Path(path).parent
    try:
        file = msgspec.yaml.decode(Path(path).read_bytes(), type=_File | None) or _File()
        tls = file.tls_config
        return Client(
            scheme=file.scheme or ("https" if tls else "http"),
            tls=_context(tls, folder) if tls else True,
            server_name=(tls.server_name or None) if tls else None,
            headers=_credentials(file, folder),
            tokens=tuple(tokens),
        )
    except ssl.SSLError:
        raise InputError(f"{path}: its certificates or its key are not valid PEM, or do not match") from None
    except OSError as error:
        raise InputError(f"{error.filename or f'a file that {path} names'}: {error.strerror}") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from None
    except (msgspec.DecodeError, ValueError):  # The parser's message quotes the line, which may hold a secret.
        raise InputError(f"{path}: not valid YAML") from None


def _context(tls: _Tls, folder: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=folder / tls.ca_file if tls.ca_file else None)
    if tls.cert_file:
        context.load_cert_chain(folder / tls.cert_file, folder / tls.key_file if tls.key_file else None)
    if tls.insecure_skip_verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _credentials(file: _File, folder: Path) -> dict[str, str]:
    def secret(text: str, name: str) -> str:
        return (folder / name).read_text("utf-8-sig").strip() if name else text

    if basic := file.basic_auth:
        pair = f"{basic.username}:{secret(basic.password, basic.password_file)}"
        return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
    if token := file.authorization:
        return {"Authorization": f"{token.type} {secret(token.credentials, token.credentials_file)}"}
    return {}


def describe_error(error: Exception) -> str:
    """Without the address, so that nodes with the same trouble share a line."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return f"its certificate is not trusted: {getattr(error.certificate_error, 'verify_message', '')}"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed; it may serve plain HTTP"
        case aiohttp.ClientConnectorDNSError():
            return "its name cannot be resolved"
        case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
            return "nothing listens on its port"
        case aiohttp.ClientConnectorError():
            return "it cannot be reached"
        case aiohttp.ClientPayloadError():
            return "its answer was cut off"
        case aiohttp.ClientResponseError():
            return "its answer is not HTTP"
        case ValueError():
            return "its address or its credentials are not valid"
    return "it closed the connection; it may need TLS, or a client certificate"


def describe_status(status: int) -> str:
    return "it wants a user name and password that it accepts" if status == 401 else f"it answered with status {status}"
