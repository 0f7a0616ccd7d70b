import shutil
import subprocess

import pytest

from lab.toolchain import require


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright  # Other environments collect this file, and lack it.

    program = require("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        expect.set_options(timeout=60_000)
        yield browser


@pytest.fixture(scope="session")
def issued(tmp_path_factory):
    """A folder of self-signed certificates and their keys."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("server", "renewed", "prometheus", "other", "stranger"):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.crt -addext subjectAltName=DNS:{name},IP:127.0.0.1"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    encrypt = "openssl pkey -in server.key -aes128 -passout pass:test -out locked.key"
    subprocess.run(encrypt.split(), cwd=folder, check=True)
    (folder / "clients.crt").write_text((folder / "prometheus.crt").read_text() + (folder / "other.crt").read_text())
    return folder
