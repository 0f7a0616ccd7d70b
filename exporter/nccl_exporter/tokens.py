"""The token that guards stacks and incidents: where it is kept, and how a client proves that it has it."""

import hmac
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

INSTALLED = Path("/etc/nccl-exporter/token")
CHALLENGE_HEADER, PROOF_HEADER = "Nccl-Exporter-Challenge", "Nccl-Exporter-Proof"
MOST_TOKENS = 8

_FEWEST_BYTES, _MOST_BYTES = 16, 8192


class Token(NamedTuple):
    secret: bytes
    source: str

    def __repr__(self) -> str:
        return f"the token in {self.source}"

    def proof(self, challenge: str, host: str, port: int) -> str:
        """It holds for one daemon at one address, so it is of no use to a tenant that poses as a node."""
        address = ip_address(host.partition("%")[0])
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        return hmac.new(self.secret, ascii((challenge, str(address), port)).encode(), "sha256").hexdigest()


def proof_header(tokens: Sequence[Token], challenge: str, host: str, port: int) -> dict[str, str]:
    """The address is the one to which the client is connected."""
    return {PROOF_HEADER: " ".join(token.proof(challenge, host, port) for token in tokens[:MOST_TOKENS])}


def is_among(offered: bytes, tokens: Iterable[Token]) -> bool:
    return any(hmac.compare_digest(offered, token.secret) for token in tokens)


def parse_token(data: bytes, source: str) -> Token:
    secret = data.decode("utf-8-sig", "replace").strip()
    if not (_FEWEST_BYTES <= len(secret) < _MOST_BYTES and all("!" <= each <= "~" for each in secret)):
        raise ValueError(f"{source} must hold one word of {_FEWEST_BYTES} to {_MOST_BYTES - 1} ASCII characters")
    return Token(secret.encode(), source)


def read_token(path: str | Path) -> Token:
    """Raises ValueError, with the reason."""
    try:
        with open(path, "rb") as file:
            return parse_token(file.read(2 * _MOST_BYTES), str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def readable_tokens(named: Token | None = None) -> list[Token]:
    """What a client may try: the one that it was given, or else the installed one and its user's own."""
    return [named] if named else [*_installed(), *filter(None, map(_private, _own_paths()))]


def server_tokens(named: Token | None = None, *, own_only: bool = False) -> list[Token]:
    """What a server accepts. It makes its user's own if need be, and has none if it cannot."""
    if named:
        return [named]
    if not own_only and (installed := _installed()):
        return installed
    for path in _own_paths():
        with suppress(OSError):
            if not os.path.lexists(path):
                _create(path)
        if token := _private(path):
            return [token]
    return []


def _installed() -> list[Token]:
    try:
        return [read_token(INSTALLED)]
    except ValueError:
        return []


def _own_paths() -> list[Path]:
    """A cluster's nodes share the home folder. TMPDIR is not used, since Slurm gives each job its own."""
    in_home = Path(os.path.expanduser("~/.config/nccl-exporter/token"))
    return [path for path in (in_home, Path(f"/tmp/nccl-exporter-{os.geteuid()}.token")) if path.is_absolute()]


def _private(path: Path) -> Token | None:
    """A file that another user could have written or read is no secret."""
    with suppress(OSError, ValueError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        found = os.fstat(file.fileno())
        if stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077:
            return parse_token(file.read(2 * _MOST_BYTES), str(path))
    return None


def _create(path: Path) -> None:
    """By a link, which fails if the name is taken: the daemons of all a job's nodes come here at once."""
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(mode=0o700, exist_ok=True)
    scratch = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(os.urandom(32).hex() + "\n")
        os.link(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)
