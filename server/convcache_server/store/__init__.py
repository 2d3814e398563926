"""All the SQL, and so all the state: any number of servers can share one database."""

from convcache_server.store.database import Database, open_database
from convcache_server.store.environments import EnvironmentStats, Scope, Usage
from convcache_server.store.migrate import migrate
from convcache_server.store.store import Store

__all__ = ["Database", "EnvironmentStats", "Scope", "Store", "Usage", "migrate", "open_database"]
