"""All the SQL. The database holds all state, so any number of servers can share one."""

from convcache_server.store.aggregates import NOTHING as NOTHING
from convcache_server.store.aggregates import Change as Change
from convcache_server.store.aggregates import Search as Search
from convcache_server.store.database import Database as Database
from convcache_server.store.database import open_database as open_database
from convcache_server.store.entries import Column as Column
from convcache_server.store.entries import winner_of as winner_of
from convcache_server.store.environments import EnvironmentInfo as EnvironmentInfo
from convcache_server.store.environments import EnvironmentKey as EnvironmentKey
from convcache_server.store.environments import EnvironmentRow as EnvironmentRow
from convcache_server.store.freezing import Freeze as Freeze
from convcache_server.store.jobs import JobRows as JobRows
from convcache_server.store.jobs import StoredRun as StoredRun
from convcache_server.store.leases import LeaseTerms as LeaseTerms
from convcache_server.store.migrate import back_up as back_up
from convcache_server.store.migrate import copy as copy
from convcache_server.store.migrate import migrate as migrate
from convcache_server.store.migrate import require_current as require_current
from convcache_server.store.migrate import restore as restore
from convcache_server.store.store import Contents as Contents
from convcache_server.store.store import Store as Store
from convcache_server.store.tokens import Grant as Grant
from convcache_server.store.tokens import Role as Role
from convcache_server.store.tokens import Tokens as Tokens
from convcache_server.store.wanted import Miss as Miss
