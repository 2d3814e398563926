"""How a call reaches a server: FailOpen -> RpcClient -> Replicas -> Channel."""
