"""Lua that needs no Redis client to be installed."""

EVEN_WHEN_FULL = "redis.call('DEL', 'unijob-nothing')"
"""Starts a script that has to run above `maxmemory`. Redis never refuses a script once it has begun to write."""
