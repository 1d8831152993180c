"""The engine's steps on Redis that have to be atomic.

The scripts that run for every job or every poll build their keys from a few arguments, which a cluster would refuse.
Their last arguments are three for each queue: how its own keys start, its first list, and how its other lists start.
They name a queue by its place among those, from 0.
"""

from unijob._redis import RUN_COMMANDS
from unijob_engine.redis.leases import FUNCTIONS, NOW

_LISTS = """
local function lists_of(n)
    local stem = ARGV[n + 2]
    return {ARGV[n + 1], stem .. '1', stem .. '2', stem .. '3', stem .. '4', stem .. '5', stem .. '6', stem .. '7',
        stem .. '8', stem .. '9'}
end
"""

# A lease that ends too far ahead is from before the clock went back, and counts as expired.
_EXPIRED = """
local function has_expired(leases, now, lease)
    return redis.call('ZCOUNT', leases, '-inf', now) > 0 or redis.call('ZCOUNT', leases, now + 2 * lease, '+inf') > 0
end
"""


def ack_and_fetch(front: str, body: str) -> str:
    """The script for a format with that `front` and that `body`.

    ARGV: of the finished delivery, how its queue's keys start, its token and its SHA-1, or three blanks; a new token;
    the lease; and the queues. It returns one text, of the queue's place, the priority, the crash count and the item.
    Where there is a body, it returns a list of that text and the body.
    """
    return f"""{FUNCTIONS} {_LISTS}
if ARGV[1] ~= '' then ack(ARGV[1] .. 'leases', ARGV[1] .. 'held', ARGV[1] .. 'crashes', ARGV[2], ARGV[3]) end
for n = 6, #ARGV, 3 do
    local stem, lists = ARGV[n], lists_of(n)
    -- One look passes over the five urgent lists, which are mostly empty, and another over the rest.
    local first = 11
    if redis.call('EXISTS', unpack(lists, 1, 5)) > 0 then first = 1
    elseif redis.call('EXISTS', unpack(lists, 6)) > 0 then first = 6 end
    for place = first, 10 do
        local key = lists[place]
        local item = redis.call('{front}POP', key)
        if item then
            local priority = string.char(47 + place)
            local crashes = hold(stem .. 'leases', stem .. 'held', stem .. 'crashes', ARGV[4], ARGV[5], priority, item)
            local text = (n - 6) / 3 .. ' ' .. priority .. ' ' .. crashes .. ' ' .. item
            -- The worker has to get the item even if its body is damaged, so that it can deal with it.
            local readable, body = pcall(function() return {body} end)
            if readable and body then return {{text, body}} end
            return text
        end
    end
end
"""


# ARGV: the worker's time, the lease, and the queues. Returns the place of a queue and the name of its set, for each set
# in which something is due.
LOOK = f"""{NOW} {_EXPIRED}
local due = {{}}
for n = 3, #ARGV, 3 do
    local stem, place = ARGV[n], (n - 3) / 3
    if has_expired(stem .. 'leases', now, ARGV[2]) then due[#due + 1] = {{place, 'leases'}} end
    for _, kind in ipairs({{'delayed', 'moving'}}) do
        if redis.call('ZCOUNT', stem .. kind, '-inf', ARGV[1]) > 0 then due[#due + 1] = {{place, kind}} end
    end
end
return due
"""

# ARGV: a time by the worker's clock, the lease, and the queues. Returns two lists of places: of the queues that have a
# ready job, and of those that have an expired lease or something that is due by that time.
SURVEY = f"""{_LISTS} {_EXPIRED}
local function has_any_key(first, last)
    local keys = {{}}
    for n = first, last, 3 do
        for _, key in ipairs(lists_of(n)) do keys[#keys + 1] = key end
        for _, kind in ipairs({{'leases', 'delayed', 'moving'}}) do keys[#keys + 1] = ARGV[n] .. kind end
    end
    return redis.call('EXISTS', unpack(keys)) > 0
end
local ready, due = {{}}, {{}}
-- Most queues have no key at all, so one look passes over twenty.
for first = 3, #ARGV, 60 do
    local last = math.min(first + 59, #ARGV)
    if has_any_key(first, last) then
        {NOW}
        for n = first, last, 3 do
            local stem, place = ARGV[n], (n - 3) / 3
            if redis.call('EXISTS', unpack(lists_of(n))) > 0 then ready[#ready + 1] = place end
            if redis.call('EXISTS', stem .. 'leases', stem .. 'delayed', stem .. 'moving') > 0
                and (redis.call('ZCOUNT', stem .. 'delayed', '-inf', ARGV[1]) > 0
                    or redis.call('ZCOUNT', stem .. 'moving', '-inf', ARGV[1]) > 0
                    or has_expired(stem .. 'leases', now, ARGV[2])) then
                due[#due + 1] = place
            end
        end
    end
end
return {{ready, due}}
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

# KEYS: the delayed jobs. ARGV: for each job its member, the number of arguments that follow for it, and its commands.
# Only the mover that removes a job runs those.
PROMOTE = f"""
{RUN_COMMANDS}
local at = 1
while at <= #ARGV do
    local last = at + 1 + ARGV[at + 1]
    if redis.call('ZREM', KEYS[1], ARGV[at]) == 1 then run(at + 2, last) end
    at = last + 1
end
"""
