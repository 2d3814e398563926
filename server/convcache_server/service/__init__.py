"""The logic of each RPC. It takes and returns messages, and knows no gRPC, HTTP or SQL."""

from functools import partial

from convcache_server.service.blocking import Blocking
from convcache_server.service.catalog import Catalog
from convcache_server.service.comparisons import Comparisons
from convcache_server.service.controls import Controls
from convcache_server.service.following import Following
from convcache_server.service.jobs import JobService
from convcache_server.service.leases import LeaseService
from convcache_server.service.lookups import Lookups
from convcache_server.service.searching import Searching
from convcache_server.service.suggestions import suggest
from convcache_server.service.usage import UsageCounter
from convcache_server.service.wanted import WantedService
from convcache_server.service.writes import Writes
from convcache_server.store import LeaseTerms, Store


class Services:
    def __init__(self, store: Store, usage: UsageCounter, terms: LeaseTerms) -> None:
        self.store = store
        self.lookups = Lookups(store, usage)
        self.suggest = partial(suggest, store)
        self.writes = Writes(store)
        self.leases = LeaseService(store, self.lookups, usage, terms)
        self.controls = Controls(store, usage)
        self.blocking = Blocking(store, usage)
        self.wanted = WantedService(store, usage, terms)
        self.jobs = JobService(store, usage)
        self.following = Following(store)
        self.catalog = Catalog(store, usage)
        self.searching = Searching(store)
        self.comparisons = Comparisons(store)
