"""What each call means. Messages go in and out; there is no gRPC and no SQL here."""

from convcache_server.service.catalog import Catalog
from convcache_server.service.controls import Controls
from convcache_server.service.deletions import Deletions
from convcache_server.service.lookups import Lookups
from convcache_server.service.suggestions import Suggestions
from convcache_server.service.tuning import Tuning
from convcache_server.service.writes import Writes

__all__ = ["Catalog", "Controls", "Deletions", "Lookups", "Suggestions", "Tuning", "Writes"]
