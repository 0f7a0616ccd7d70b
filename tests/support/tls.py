"""Web config files and clients for the certificates of the `issued` fixture."""

import contextlib
import http.client
import ssl

SERVER = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n"
MUTUAL = SERVER + "  client_ca_file: clients.crt\n  client_auth_type: RequireAndVerifyClientCert\n"


def client(issued, name=None, trusts="server"):
    context = ssl.create_default_context(cafile=issued / f"{trusts}.crt")
    if name:
        context.load_cert_chain(issued / f"{name}.crt", issued / f"{name}.key")
    return context


def get(port, path="/", context=None, host="127.0.0.1", method="GET"):
    kind, options = (http.client.HTTPSConnection, {"context": context}) if context else (http.client.HTTPConnection, {})
    with contextlib.closing(kind(host, port, timeout=20, **options)) as connection:
        connection.request(method, path, headers={"Accept": "text/plain"})
        response = connection.getresponse()
        return response.status, response.read()
