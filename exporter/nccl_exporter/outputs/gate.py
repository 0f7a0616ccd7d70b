"""Tells whether a request to the daemon comes with a credential."""

import hmac
import os
from collections.abc import Sequence
from wsgiref.types import WSGIEnvironment

from nccl_exporter.tokens import CHALLENGE_HEADER, MOST_TOKENS, PROOF_HEADER, Token, is_among

_PROOFS = "HTTP_" + PROOF_HEADER.upper().replace("-", "_")


class Gate:
    def __init__(self, tokens: Sequence[Token]) -> None:
        self._tokens = tokens
        self._challenge = os.urandom(16).hex()  # so that no proof outlives this process
        self.invitation = [(CHALLENGE_HEADER, self._challenge)] if tokens else []

    def admits(self, environ: WSGIEnvironment) -> bool:
        if environ.get("SSL_CLIENT_VERIFY") == "SUCCESS":
            return True
        scheme, _, offered = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        if scheme.lower() == "bearer" and is_among(offered.strip().encode(), self._tokens):
            return True
        return _PROOFS in environ and any(
            hmac.compare_digest(proof.encode(), expected.encode())
            for expected in self._proofs_for(environ["SERVER_ADDR"], int(environ["SERVER_PORT"]))
            for proof in environ[_PROOFS].split()[:MOST_TOKENS]
        )

    def _proofs_for(self, host: str, port: int) -> list[str]:
        return [token.proof(self._challenge, host, port) for token in self._tokens]
