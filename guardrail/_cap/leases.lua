-- A cap for all servers. Each request that holds a slot or waits for one has a lease, named
-- "WORKER:NUMBER", which its worker renews. A free slot goes straight to the first waiter, whose
-- worker is told on its own channel.
--
-- A worker may stand still. So a waiter that was not renewed within `awake_for` seconds is passed
-- over, and a slot that is handed to one is lost `claim_within` seconds after its latest renewal.
-- Such leases end in "+": version 0.1.0 renews too seldom for that.
--
-- Keys: the leases, by when they expire; and those of them that wait, by priority and arrival.
-- `cap` has the limit, those times, a lease's lifetime in seconds, and the start of the channels' names.

local functions = {}
local LEVEL_STEP = 2 ^ 32 -- above any time of arrival

local function tell(cap, lease, news)
  publish(cap.channel .. string.match(lease, "^[^:]*"), lease .. " " .. news)
end

local function drop(keys, lease)
  redis.call("ZREM", keys[1], lease)
  redis.call("ZREM", keys[2], lease)
end

-- Gives a slot to a waiter, unless its worker stands still. Returns whether it has.
local function serve(keys, cap, lease)
  if string.sub(lease, -1) == "+" then
    local renewed_at = (redis.call("ZSCORE", keys[1], lease) or 0) - cap.lifetime
    if redis_now > renewed_at + cap.awake_for then return false end
    redis.call("ZADD", keys[1], exact(renewed_at + math.min(cap.claim_within, cap.lifetime)), lease)
  end
  redis.call("ZREM", keys[2], lease)
  tell(cap, lease, "held")
  return true
end

-- Drops the expired leases, and serves waiters. Returns how many hold a slot, and how many wait.
local function hand_out(keys, cap)
  for _, lease in ipairs(redis.call("ZRANGEBYSCORE", keys[1], "-inf", exact(redis_now))) do
    drop(keys, lease)
  end
  local waiting = redis.call("ZCARD", keys[2])
  local held = redis.call("ZCARD", keys[1]) - waiting
  local passed_over = 0
  while held < cap.limit and passed_over < waiting do
    if serve(keys, cap, redis.call("ZRANGE", keys[2], passed_over, passed_over)[1]) then
      held, waiting = held + 1, waiting - 1
    else
      passed_over = passed_over + 1
    end
  end
  return held, waiting
end

local function prolong(keys, cap, leases)
  for _, lease in ipairs(leases) do
    redis.call("ZADD", keys[1], exact(redis_now + cap.lifetime), lease)
  end
  redis.call("PEXPIRE", keys[1], cap.lifetime * 1000)
  redis.call("PEXPIRE", keys[2], cap.lifetime * 1000)
  longest_lifetime = math.max(longest_lifetime, cap.lifetime * 1000)
end

-- Returns "held", "waiting" or "refused". In a full queue, a lower priority gives way. One that
-- `follows` is "skipped" unless the request has passed the operation before it.
function functions.acquire(keys, cap, lease, level, room, follows)
  if follows and not has_passed then return "skipped" end
  local held, waiting = hand_out(keys, cap)
  if held >= cap.limit then
    if waiting >= room then
      local last = redis.call("ZRANGE", keys[2], -1, -1, "WITHSCORES")
      if not last[1] or math.floor(last[2] / LEVEL_STEP) <= level then return "refused" end
      drop(keys, last[1])
      tell(cap, last[1], "refused")
    end
    redis.call("ZADD", keys[2], exact(level * LEVEL_STEP + redis_now), lease)
  end
  prolong(keys, cap, { lease })
  passes = held < cap.limit
  return passes and "held" or "waiting"
end

function functions.count(keys, cap)
  return (hand_out(keys, cap))
end

function functions.release(keys, cap, lease)
  drop(keys, lease)
  hand_out(keys, cap)
end

-- `holding` are counted even if Redis never gave them, or has lost them. Returns whether the cap is
-- full, and then what has become of each of `waiting`, as a worker may have missed being told.
function functions.renew(keys, cap, holding, waiting)
  local alive = {}
  for _, lease in ipairs(holding) do
    redis.call("ZREM", keys[2], lease)
    table.insert(alive, lease)
  end
  for _, lease in ipairs(waiting) do
    if redis.call("ZSCORE", keys[1], lease) then table.insert(alive, lease) end
  end
  prolong(keys, cap, alive)
  local reply = { hand_out(keys, cap) >= cap.limit }
  for _, lease in ipairs(waiting) do
    local state = redis.call("ZSCORE", keys[2], lease) and "waiting" or "held"
    table.insert(reply, redis.call("ZSCORE", keys[1], lease) and state or "lost")
  end
  return reply
end

return functions
