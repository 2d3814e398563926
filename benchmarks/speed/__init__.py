"""Times convcache against Redis and other baselines. `make bench` runs it."""
