"""Prometheus metrics.

`/metrics` needs no token, so no label holds a namespace or any other text from a client.
"""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from convcache._core.counts import OUTCOMES

disable_created_metrics()  # type: ignore[no-untyped-call]

calls = Counter("convcache_calls", "gRPC calls that ended.", ["method", "code"])
call_seconds = Histogram(
    "convcache_call_seconds",
    "How long calls took, once they had a thread.",
    ["method"],
    buckets=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30),
)
calls_in_flight = Gauge("convcache_calls_in_flight", "Calls running or waiting.", ["lane"])
streams = Gauge("convcache_streams", "Open streams, waiting or not.", ["method"])
commits = Counter("convcache_commits", "Transactions that wrote to an environment.")
lookups = Counter("convcache_lookups", "Problems looked up.", ["result"])
counts = {field: lookups.labels(outcome) for field, outcome in OUTCOMES.items()}
"""The counter for each field of a Counts message that has one."""
counts["seconds_saved"] = Counter("convcache_saved_seconds", "Tuning time that hits saved.")
ready = Gauge("convcache_ready", "1 while the database answers and the server is not stopping.")
