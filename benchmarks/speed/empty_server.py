"""A gRPC server that does nothing: the least that any call can cost."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

METHOD = "/Empty/Call"

if __name__ == "__main__":
    call: Any = grpc.unary_unary_rpc_method_handler(lambda *_: b"")
    handler = grpc.method_handlers_generic_handler("Empty", {"Call": call})
    server = grpc.server(ThreadPoolExecutor(16), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()
