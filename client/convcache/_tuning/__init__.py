"""`get_or_tune`: workers share the tuning of missing problems through leases."""
