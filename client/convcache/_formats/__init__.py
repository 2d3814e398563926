"""Files to entries and back. No network."""
