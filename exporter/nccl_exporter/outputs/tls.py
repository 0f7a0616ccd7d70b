"""Reads `--web.config.file`, in the format of Prometheus's exporter-toolkit."""

import logging
import os
import ssl
from typing import Any, NoReturn

from nccl_exporter.text import printable

log = logging.getLogger(__name__)

_SECTION = "tls_server_config"
_FILE_KEYS = ("cert_file", "key_file", "client_ca_file")
_KEYS = (*_FILE_KEYS, "client_auth_type", "client_allowed_sans", "min_version", "max_version")
_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
# Python cannot ask for a certificate without verifying it, which rules out the toolkit's other two policies.
_POLICIES = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}


class TlsSettings:
    """A checked `tls_server_config` whose certificates load. Anything else is a ValueError."""

    def __init__(self, section: dict[str, Any], folder: str) -> None:
        self._files = {key: os.path.join(folder, _text(section, key)) for key in _FILE_KEYS if key in section}
        self._policy = _choice(section, "client_auth_type", _POLICIES, "NoClientCert")
        self._min_version = _choice(section, "min_version", _VERSIONS, "TLS12")
        self._max_version = _choice(section, "max_version", _VERSIONS, "TLS13")
        self._allowed_names = section.get("client_allowed_sans")
        self._check()
        self._loaded = self._file_versions()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        """The context for a new connection. Until renewed files load, the previous ones stay in use."""
        versions = self._file_versions()
        if versions != self._loaded:
            self._loaded = versions
            try:
                self._context = self._load()
            except ValueError as error:
                log.warning("keeping the previous TLS certificates: %s", error)
        return self._context

    def admits(self, client: ssl.SSLSocket | ssl.SSLObject) -> bool:
        if self._allowed_names is None:
            return True
        certificate: dict[str, Any] = client.getpeercert() or {}
        return any(name in self._allowed_names for _, name in certificate.get("subjectAltName", ()))

    def _check(self) -> None:
        for key in ("cert_file", "key_file"):
            if key not in self._files:
                raise ValueError(f"{key} is missing")
        if ("client_ca_file" in self._files) != (self._policy != ssl.CERT_NONE):
            raise ValueError("client_ca_file and a client_auth_type that verifies certificates must be set together")
        if self._min_version > self._max_version:
            raise ValueError("min_version is above max_version")
        if (names := self._allowed_names) is not None:
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise ValueError("client_allowed_sans must be a list of names")
            if self._policy != ssl.CERT_REQUIRED:
                raise ValueError("client_allowed_sans needs client_auth_type: RequireAndVerifyClientCert")

    def _file_versions(self) -> list[tuple[int, int, int]]:
        try:
            return [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, self._files.values())]
        except OSError:
            return []

    def _load(self) -> ssl.SSLContext:
        for key, path in self._files.items():
            try:
                open(path, "rb").close()  # OpenSSL's own error would not name the file.
            except OSError as error:
                raise ValueError(f"cannot read {key} {path}: {error.strerror}") from None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version, context.maximum_version = self._min_version, self._max_version
        context.verify_mode = self._policy
        try:
            context.load_cert_chain(self._files["cert_file"], self._files["key_file"], _refuse_passphrase)
        except OSError:
            raise ValueError("cert_file and key_file are not a matching PEM certificate and key") from None
        if "client_ca_file" in self._files:
            try:
                context.load_verify_locations(self._files["client_ca_file"])
            except OSError:
                raise ValueError("client_ca_file holds no PEM certificate") from None
        return context


def load_web_config(path: str) -> TlsSettings | None:
    """None means plain HTTP: no path, or a file that sets nothing. A fault is a ValueError of one line."""
    if not path:
        return None
    try:
        document = _mapping(_read_yaml(path), "the file", (_SECTION,))
        section = _mapping(document.get(_SECTION), _SECTION, _KEYS)
        return TlsSettings(section, os.path.dirname(os.path.abspath(path))) if section else None
    except ValueError as error:
        raise ValueError(printable(f"{path}: {error}", 500)) from None


def _read_yaml(path: str) -> object:
    import yaml

    try:
        with open(path, "rb") as file:
            return yaml.safe_load(file)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except yaml.MarkedYAMLError as error:
        # The full message quotes the line, which may hold a secret.
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"not valid YAML{where}: {error.problem}") from None
    except yaml.YAMLError:
        raise ValueError("not a text file") from None


def _mapping(value: object, name: str, keys: tuple[str, ...]) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a mapping")
    for key in value:
        if key not in keys:
            raise ValueError(f"the key {key} is not supported; {name} may hold {', '.join(keys)}")
    return {key: item for key, item in value.items() if item not in (None, "")}


def _text(section: dict[str, Any], key: str, default: str = "") -> str:
    value = section.get(key, default)
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a string")
    return value


def _choice(section: dict[str, Any], key: str, choices: dict[str, Any], default: str) -> Any:
    name = _text(section, key, default)
    if name not in choices:
        raise ValueError(f"{key} {name} is not supported; use one of {', '.join(choices)}")
    return choices[name]


def _refuse_passphrase() -> NoReturn:
    # Without this callback OpenSSL would prompt on the terminal.
    raise ValueError("key_file is encrypted, and passphrases are not supported")
