"""All the SQL. The database holds all state, so any number of servers can share one."""

from convcache_server.store.aggregates import Change, Search
from convcache_server.store.database import Database, open_database
from convcache_server.store.entries import Column, winner_of
from convcache_server.store.environments import (
    EnvironmentInfo,
    EnvironmentKey,
    EnvironmentRow,
    Usage,
)
from convcache_server.store.freezing import Freeze
from convcache_server.store.leases import LeaseTerms
from convcache_server.store.migrate import back_up, copy, migrate, require_current, restore
from convcache_server.store.store import Contents, Store
from convcache_server.store.tokens import Grant, Role, Tokens
from convcache_server.store.wanted import Miss

__all__ = [
    "Change",
    "Column",
    "Contents",
    "Database",
    "EnvironmentInfo",
    "EnvironmentKey",
    "EnvironmentRow",
    "Freeze",
    "Grant",
    "LeaseTerms",
    "Miss",
    "Role",
    "Search",
    "Store",
    "Tokens",
    "Usage",
    "back_up",
    "copy",
    "migrate",
    "open_database",
    "require_current",
    "restore",
    "winner_of",
]
