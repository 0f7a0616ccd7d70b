"""The daemon's real server and routes, over a made-up node."""

from contextlib import closing, contextmanager

from nccl_exporter.outputs.http import WebServer
from nccl_exporter.outputs.routes import Routes


@contextmanager
def serving(node, tls=None, **options):
    """Gives its port."""
    routes = Routes(lambda: node.snapshot, clock=lambda: node.snapshot.at.mono, **options)
    with closing(WebServer(("127.0.0.1", 0), routes, tls)) as server:
        server.start()
        yield server.port
