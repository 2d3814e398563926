"""The convcache server. Calls go from `rpc` to `service` to `store`.

Its only public interface is the `convcache-server` command.
"""
