"""The gRPC layer: authenticates each call, and runs it on the service."""
