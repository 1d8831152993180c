"""The steps on Redis that have to be atomic.

Beside the backend's ten lists, each queue has its `leases` (a sorted set, token to expiry), what they have `held` (a
hash, token to priority digit and item), and its `crashes` (a hash, by the item's SHA-1). Leases use the server's clock.
The scripts that run for every job or every poll build their keys from a few arguments, which a cluster would refuse.
"""

from unijob._redis import EVEN_WHEN_FULL, RUN_COMMANDS

NOW = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1000000
"""

# ARGV: of the finished delivery, how its queue's keys start, its token and its SHA-1, or three blanks; a new token; the
# end to pop; the lease; and for each queue how its keys start, its first list, and how its other lists start.
# Returns the queue's place, the priority, the crash count and the item, as one text.
EXCHANGE = f"""
if ARGV[1] ~= '' then
    redis.call('ZREM', ARGV[1] .. 'leases', ARGV[2])
    redis.call('HDEL', ARGV[1] .. 'held', ARGV[2])
    redis.call('HDEL', ARGV[1] .. 'crashes', ARGV[3])
end
for n = 7, #ARGV, 3 do
    local stem, lists = ARGV[n], {{ARGV[n + 1]}}
    for priority = 1, 9 do lists[priority + 1] = ARGV[n + 2] .. string.char(48 + priority) end
    -- One look passes over the five urgent lists, which are mostly empty.
    local first = redis.call('EXISTS', unpack(lists, 1, 5)) > 0 and 1
    for place = first or redis.call('EXISTS', unpack(lists, 6)) > 0 and 6 or 11, 10 do
        local item = redis.call(ARGV[5] .. 'POP', lists[place])
        if item then
            {NOW}
            local priority = string.char(47 + place)
            redis.call('ZADD', stem .. 'leases', now + ARGV[6], ARGV[4])
            redis.call('HSET', stem .. 'held', ARGV[4], priority .. item)
            local crashes = redis.call('HGET', stem .. 'crashes', redis.sha1hex(item)) or '0'
            return (n - 7) / 3 .. ' ' .. priority .. ' ' .. crashes .. ' ' .. item
        end
    end
end
"""

# KEYS: each delivery's leases. ARGV: each delivery's token, and then the lease.
RENEW = f"""
{EVEN_WHEN_FULL}
{NOW}
for n, leases in ipairs(KEYS) do
    local expiry = redis.call('ZSCORE', leases, ARGV[n])
    if expiry and tonumber(expiry) > 0 then  -- 0 marks one that was given back
        redis.call('ZADD', leases, now + ARGV[#ARGV], ARGV[n])
    end
end
"""

# ARGV: the worker's time, the lease, then for each queue its leases, its delayed jobs and what a migration has set
# aside. Returns the places among those, from 0, of the sets in which something is due. A lease that ends too far ahead
# is from before the clock went back, and counts as expired.
LOOK = f"""
{NOW}
local due = {{}}
for n = 3, #ARGV do
    local leases = n % 3 == 0
    if redis.call('ZCOUNT', ARGV[n], '-inf', leases and now or ARGV[1]) > 0
        or leases and redis.call('ZCOUNT', ARGV[n], now + 2 * ARGV[2], '+inf') > 0 then
        due[#due + 1] = n - 3
    end
end
return due
"""

# KEYS: one queue's leases, held and crashes, and its ten lists. ARGV: the command that pushes to the front, the lease,
# and the overdue tokens. Returns the other expired tokens.
RECOVER = f"""
{EVEN_WHEN_FULL}
{NOW}
local overdue, others = {{}}, {{}}
for n = 3, #ARGV do overdue[ARGV[n]] = true end
for _, range in ipairs({{{{now, '-inf'}}, {{'+inf', now + 2 * ARGV[2]}}}}) do
    for _, token in ipairs(redis.call('ZREVRANGEBYSCORE', KEYS[1], range[1], range[2])) do
        local given_back = tonumber(redis.call('ZSCORE', KEYS[1], token)) == 0
        if given_back or overdue[token] then
            local held = redis.call('HGET', KEYS[2], token)
            if held then
                redis.call(ARGV[1], KEYS[4 + string.sub(held, 1, 1)], string.sub(held, 2))
                if not given_back then redis.call('HINCRBY', KEYS[3], redis.sha1hex(string.sub(held, 2)), 1) end
            end
            redis.call('ZREM', KEYS[1], token)
            redis.call('HDEL', KEYS[2], token)
        else
            others[#others + 1] = token
        end
    end
end
return others
"""

# KEYS: the delayed jobs. ARGV: the time, and the most jobs and bytes to give.
DUE = """
local due, size = {}, 0
for n = 0, math.min(redis.call('ZCOUNT', KEYS[1], '-inf', ARGV[1]), ARGV[2]) - 1 do
    due[n + 1] = redis.call('ZRANGE', KEYS[1], n, n)[1]
    size = size + #due[n + 1]
    if size > tonumber(ARGV[3]) then break end
end
return due
"""

# KEYS: the delayed jobs, and a key that workers of 0.2.0 watch while they move some. ARGV: for each job its member, the
# number of arguments that follow for it, and its commands. Only the mover that removes a job runs those.
PROMOTE = f"""
{RUN_COMMANDS}
local at = 1
while at <= #ARGV do
    local last = at + 1 + ARGV[at + 1]
    if redis.call('ZREM', KEYS[1], ARGV[at]) == 1 then run(at + 2, last) end
    at = last + 1
end
redis.call('SET', KEYS[2], 1)
redis.call('DEL', KEYS[2])
"""
