"""MIOpen's find-db and perf-db, and its driver's command lines. See docs/formats.md."""
