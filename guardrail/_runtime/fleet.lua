-- What the servers tell each other, and the command.

local functions = {}

-- Has every worker look at what has changed. The channel is named like a key, as ACLs expect.
local function announce(key)
  publish(string.match(key, "^.*:") .. "news", "")
end

-- The log of overrides for all servers. Its version is the number of its newest entry. Given a new
-- version and log, it stores them if `known` is still the version.
-- Returns the time, the version that was found, and the log if that version is news.
function functions.broadcasts(keys, known, new_version, new_log)
  local version = redis.call("HGET", keys[1], "version") or "0"
  if new_version and version == known then
    redis.call("HSET", keys[1], "version", new_version, "log", new_log)
    announce(keys[1])
  else
    -- Servers probe with this function, so it must fail on a Redis that is full or read-only.
    redis.call("HSET", keys[1], "version", version)
  end
  redis.call("PEXPIRE", keys[1], DAY)
  return { exact(redis_now), version, version ~= known and redis.call("HGET", keys[1], "log") or "[]" }
end

-- Stores the description of a guard's rate limits, or with no argument returns it.
function functions.descriptions(keys, text)
  if not text then return redis.call("GET", keys[1]) end
  redis.call("SET", keys[1], text, "PX", DAY)
end

-- Notes a dependency that has asked not to be called for so many seconds, if one is given.
-- Returns each such dependency, followed by the seconds that are left.
function functions.holdoffs(keys, dependency, seconds)
  if dependency and redis_now + seconds > tonumber(redis.call("ZSCORE", keys[1], dependency) or 0) then
    redis.call("ZADD", keys[1], exact(redis_now + seconds), dependency)
    -- There is one for each account, so only those that end last are kept.
    for _, old in ipairs(redis.call("ZRANGE", keys[1], 0, -1025)) do redis.call("ZREM", keys[1], old) end
    redis.call("PEXPIRE", keys[1], DAY)
    announce(keys[1])
  end
  local found = redis.call("ZRANGEBYSCORE", keys[1], exact(redis_now), "+inf", "WITHSCORES")
  for at = 2, #found, 2 do found[at] = found[at] - redis_now end
  return found
end

-- Keys of the next two: the servers, by when each was last heard of; and their summaries, with
-- the channel of the worker that sent each.

-- Returns how many servers have been heard of within `alive_for` seconds.
function functions.publish(keys, server, summary, alive_for, kept_for, channel)
  for _, old in ipairs(redis.call("ZRANGEBYSCORE", keys[1], "-inf", exact(redis_now - kept_for))) do
    redis.call("ZREM", keys[1], old)
    redis.call("HDEL", keys[2], old, old .. " channel")
  end
  if redis_now - (redis.call("ZSCORE", keys[1], server) or 0) > alive_for then announce(keys[1]) end
  redis.call("ZADD", keys[1], exact(redis_now), server)
  redis.call("HSET", keys[2], server .. " channel", channel)
  if summary then redis.call("HSET", keys[2], server, summary) end
  redis.call("PEXPIRE", keys[1], kept_for * 1000)
  redis.call("PEXPIRE", keys[2], kept_for * 1000)
  return #redis.call("ZRANGEBYSCORE", keys[1], exact(redis_now - alive_for), "+inf")
end

-- Returns for each server its id, the seconds since it was heard of, and its summary. An idle
-- one calls seldom, so its subscription counts as a word.
function functions.servers(keys, alive_for)
  local found, servers = redis.call("ZRANGE", keys[1], 0, -1, "WITHSCORES"), {}
  for at = 1, #found, 2 do
    local summary = redis.call("HGET", keys[2], found[at]) or ""
    local silent_for, channel = redis_now - found[at + 1], redis.call("HGET", keys[2], found[at] .. " channel")
    -- An ACL may forbid the question, and then the answer has no count.
    if channel and silent_for < alive_for and redis.pcall("PUBSUB", "NUMSUB", channel)[2] ~= 0 then
      silent_for = 0
    end
    table.insert(servers, { found[at], silent_for, summary })
  end
  return servers
end

return functions
