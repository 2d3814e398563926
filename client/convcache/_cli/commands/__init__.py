"""The subcommands of `convcache`."""
