"""The steps on Redis that have to be atomic.

Each queue has thirteen keys here, in this order: its leases (a sorted set, token to expiry), what they hold (a hash,
token to priority digit and item), the backend's ten lists, most urgent first, and the crash counts (a hash, by the
item's SHA-1). Leases use the server's clock.
"""

NOW = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1000000
"""

# KEYS: thirteen for each queue. ARGV: the pop command, a token, the lease in seconds.
CLAIM = f"""
for base = 0, #KEYS - 1, 13 do
    if redis.call('EXISTS', unpack(KEYS, base + 3, base + 12)) > 0 then
        {NOW}
        for priority = 0, 9 do
            local item = redis.call(ARGV[1], KEYS[base + 3 + priority])
            if item then
                redis.call('ZADD', KEYS[base + 1], now + ARGV[3], ARGV[2])
                redis.call('HSET', KEYS[base + 2], ARGV[2], priority .. item)
                return {{base / 13, priority, item, redis.call('HGET', KEYS[base + 13], redis.sha1hex(item)) or 0}}
            end
        end
    end
end
"""

# KEYS: each claim's leases. ARGV: the lease in seconds, then each claim's token.
RENEW = f"""
{NOW}
for n, leases in ipairs(KEYS) do
    local expiry = redis.call('ZSCORE', leases, ARGV[n + 1])
    if expiry and tonumber(expiry) > 0 then  -- 0 marks one that was given back
        redis.call('ZADD', leases, now + ARGV[1], ARGV[n + 1])
    end
end
"""

# KEYS: for each queue its leases, its delayed jobs and what a migration has set aside. ARGV: the worker's time.
# Returns the places in KEYS, from 0, of the sets in which something is due.
LOOK = f"""
{NOW}
local due = {{}}
for n, key in ipairs(KEYS) do
    if redis.call('ZCOUNT', key, '-inf', n % 3 == 1 and now or ARGV[1]) > 0 then
        due[#due + 1] = n - 1
    end
end
return due
"""

# KEYS: one queue's thirteen. ARGV: the command that pushes to the front.
RECOVER = f"""
{NOW}
for _, token in ipairs(redis.call('ZREVRANGEBYSCORE', KEYS[1], now, '-inf', 'LIMIT', 0, 500)) do
    local held = redis.call('HGET', KEYS[2], token)
    if held then
        redis.call(ARGV[1], KEYS[3 + string.sub(held, 1, 1)], string.sub(held, 2))
        if tonumber(redis.call('ZSCORE', KEYS[1], token)) > 0 then  -- its worker died, and did not give it back
            redis.call('HINCRBY', KEYS[13], redis.sha1hex(string.sub(held, 2)), 1)
        end
    end
    redis.call('ZREM', KEYS[1], token)
    redis.call('HDEL', KEYS[2], token)
end
"""
