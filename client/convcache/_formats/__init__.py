"""Converts files to entries and back. Nothing here uses the network."""
