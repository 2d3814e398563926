"""All the SQL, and so all the state: any number of servers can share one database."""

from convcache_server.store.contents import Contents
from convcache_server.store.database import Database, open_database
from convcache_server.store.environments import Scope
from convcache_server.store.leases import LeaseTerms
from convcache_server.store.migrate import migrate
from convcache_server.store.store import Store
from convcache_server.store.usage import Usage

__all__ = [
    "Contents",
    "Database",
    "LeaseTerms",
    "Scope",
    "Store",
    "Usage",
    "migrate",
    "open_database",
]
