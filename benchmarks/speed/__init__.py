"""Times convcache against Redis and other yardsticks. `make bench` runs it."""
