"""The steps on Redis that have to be atomic.

Beside the backend's ten lists, each queue has its `leases` (a sorted set, token to expiry), what they have `held` (a
hash, token to priority digit and item), and its `crashes` (a hash, by the item's SHA-1). Leases use the server's clock.
The scripts that run for every job or every poll build their keys from a few arguments, which a cluster would refuse.
"""

from unijob_brokers.inbox import LEASE

NOW = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1000000
"""

# ARGV: of the finished claim, how its queue's keys start, its token and its SHA-1, or three blanks; a new token; the
# end to pop; and for each queue how its keys start, its first list, and how its other lists start.
# Returns the queue's place, the priority, the crash count and the item, as one text.
EXCHANGE = f"""
if ARGV[1] ~= '' then
    redis.call('ZREM', ARGV[1] .. 'leases', ARGV[2])
    redis.call('HDEL', ARGV[1] .. 'held', ARGV[2])
    redis.call('HDEL', ARGV[1] .. 'crashes', ARGV[3])
end
for n = 6, #ARGV, 3 do
    local stem, lists = ARGV[n], {{ARGV[n + 1]}}
    for priority = 1, 9 do lists[priority + 1] = ARGV[n + 2] .. string.char(48 + priority) end
    -- One look passes over the five urgent lists, which are mostly empty.
    local first = redis.call('EXISTS', unpack(lists, 1, 5)) > 0 and 1
    for place = first or redis.call('EXISTS', unpack(lists, 6)) > 0 and 6 or 11, 10 do
        local item = redis.call(ARGV[5] .. 'POP', lists[place])
        if item then
            {NOW}
            local priority = string.char(47 + place)
            redis.call('ZADD', stem .. 'leases', now + {LEASE}, ARGV[4])
            redis.call('HSET', stem .. 'held', ARGV[4], priority .. item)
            local crashes = redis.call('HGET', stem .. 'crashes', redis.sha1hex(item)) or '0'
            return (n - 6) / 3 .. ' ' .. priority .. ' ' .. crashes .. ' ' .. item
        end
    end
end
"""

# KEYS: each claim's leases. ARGV: each claim's token.
RENEW = f"""
{NOW}
for n, leases in ipairs(KEYS) do
    local expiry = redis.call('ZSCORE', leases, ARGV[n])
    if expiry and tonumber(expiry) > 0 then  -- 0 marks one that was given back
        redis.call('ZADD', leases, now + {LEASE}, ARGV[n])
    end
end
"""

# ARGV: the worker's time, then for each queue its leases, its delayed jobs and what a migration has set aside.
# Returns the places among those, from 0, of the sets in which something is due.
LOOK = f"""
{NOW}
local due = {{}}
for n = 2, #ARGV do
    if redis.call('ZCOUNT', ARGV[n], '-inf', n % 3 == 2 and now or ARGV[1]) > 0 then
        due[#due + 1] = n - 2
    end
end
return due
"""

# KEYS: one queue's leases, held and crashes, and its ten lists. ARGV: the command that pushes to the front.
RECOVER = f"""
{NOW}
for _, token in ipairs(redis.call('ZREVRANGEBYSCORE', KEYS[1], now, '-inf', 'LIMIT', 0, 500)) do
    local held = redis.call('HGET', KEYS[2], token)
    if held then
        redis.call(ARGV[1], KEYS[4 + string.sub(held, 1, 1)], string.sub(held, 2))
        if tonumber(redis.call('ZSCORE', KEYS[1], token)) > 0 then  -- its worker died, and did not give it back
            redis.call('HINCRBY', KEYS[3], redis.sha1hex(string.sub(held, 2)), 1)
        end
    end
    redis.call('ZREM', KEYS[1], token)
    redis.call('HDEL', KEYS[2], token)
end
"""
