"""All the SQL, and so all the state: any number of servers can share one database."""

from convcache_server.store.aggregates import Change, Search, Tally
from convcache_server.store.contents import Contents
from convcache_server.store.copying import back_up, copy
from convcache_server.store.database import Database, open_database
from convcache_server.store.environments import Found, Place, Scope
from convcache_server.store.leases import LeaseTerms
from convcache_server.store.migrate import migrate, require_current
from convcache_server.store.store import Store
from convcache_server.store.tokens import Grant, Role, Tokens
from convcache_server.store.usage import Usage

__all__ = [
    "Change",
    "Contents",
    "Database",
    "Found",
    "Grant",
    "LeaseTerms",
    "Place",
    "Role",
    "Scope",
    "Search",
    "Store",
    "Tally",
    "Tokens",
    "Usage",
    "back_up",
    "copy",
    "migrate",
    "open_database",
    "require_current",
]
