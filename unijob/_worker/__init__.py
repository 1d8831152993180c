"""`unijob worker`: the processes that run jobs for a backend's worker."""
