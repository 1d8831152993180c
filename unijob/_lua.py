"""Lua that needs no Redis client to be installed."""

EVEN_WHEN_FULL = """
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('DEL', KEYS[1]) else redis.call('RENAMENX', KEYS[1], KEYS[1]) end
"""
"""Starts a script that has to run above `maxmemory`. Redis never refuses a script once it has begun to write.

It is a write that changes nothing, to the script's first key, since a user may have rights to no other.
"""
