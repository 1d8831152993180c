"""The engine's steps on Redis that have to be atomic.

The scripts that run for every job or every poll build their keys from a few arguments, which a cluster would refuse.
"""

from unijob._redis import RUN_COMMANDS
from unijob_engine.redis.leases import FUNCTIONS, NOW

# ARGV: of the finished delivery, how its queue's keys start, its token and its SHA-1, or three blanks; a new token; the
# end to pop; the lease; and for each queue how its keys start, its first list, and how its other lists start.
# Returns the queue's place, the priority, the crash count and the item, as one text.
ACK_AND_FETCH = f"""{FUNCTIONS}
if ARGV[1] ~= '' then ack(ARGV[1] .. 'leases', ARGV[1] .. 'held', ARGV[1] .. 'crashes', ARGV[2], ARGV[3]) end
for n = 7, #ARGV, 3 do
    local stem, lists = ARGV[n], {{ARGV[n + 1]}}
    for priority = 1, 9 do lists[priority + 1] = ARGV[n + 2] .. string.char(48 + priority) end
    -- One look passes over the five urgent lists, which are mostly empty.
    local first = redis.call('EXISTS', unpack(lists, 1, 5)) > 0 and 1
    for place = first or redis.call('EXISTS', unpack(lists, 6)) > 0 and 6 or 11, 10 do
        local item = redis.call(ARGV[5] .. 'POP', lists[place])
        if item then
            local priority = string.char(47 + place)
            local crashes = hold(stem .. 'leases', stem .. 'held', stem .. 'crashes', ARGV[4], ARGV[6], priority, item)
            return (n - 7) / 3 .. ' ' .. priority .. ' ' .. crashes .. ' ' .. item
        end
    end
end
"""

# ARGV: the worker's time, the lease, then for each queue its leases, its delayed jobs and what a migration has set
# aside. Returns the places among those, from 0, of the sets in which something is due.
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

# ARGV: a time by the worker's clock, the lease, how many ready lists follow, those, and then the sets as for LOOK.
# Returns whether a job is ready, a lease has expired, or something is due by that time.
EXPECTS = f"""
local function any(first, last)
    for n = first, last, 5000 do
        if redis.call('EXISTS', unpack(ARGV, n, math.min(n + 4999, last))) > 0 then return true end
    end
end
if not any(4, #ARGV) then return 0 end
if any(4, 3 + ARGV[3]) then return 1 end
{NOW}
for n = 4 + ARGV[3], #ARGV do
    local leases = (n - ARGV[3]) % 3 == 1
    local first = tonumber(redis.call('ZRANGE', ARGV[n], 0, 0, 'WITHSCORES')[2])
    if first and first <= (leases and now or tonumber(ARGV[1])) then return 1 end
    if first and leases and redis.call('ZCOUNT', ARGV[n], now + 2 * ARGV[2], '+inf') > 0 then return 1 end
end
return 0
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
