"""The HTTP port: health checks, metrics, and read-only pages."""

from convcache_server.web.app import start_http
from convcache_server.web.guard import Pages

__all__ = ["Pages", "start_http"]
