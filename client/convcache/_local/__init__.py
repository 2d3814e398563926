"""The local cache: one user's own server on SQLite, for a host with no other. It needs Linux."""
