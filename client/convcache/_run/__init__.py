"""`convcache run`: syncs the tuning files of an unchanged job with the cache."""
