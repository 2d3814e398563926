"""The convcache server: gRPC edge -> service -> store. Its public surface is its command."""
