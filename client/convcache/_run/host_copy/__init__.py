"""The host copy: this host's copy of the cache, which all its jobs are served from.

`Mirror` is the way in. It keeps the tables of `entries`, `queue` and `usage` in step with the
server.
"""
