"""Configuration: options, rules, the declared jobs and the chosen backend."""
