"""The gRPC API: generated from protos/convcache/v1 by `make protos`."""
