"""The commands. `convcache` offers every click command that a module here defines."""
