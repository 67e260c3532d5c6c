-- The breakers that all servers share. Each has an entry: the latest opening or closing, with its
-- time as its version; and the server whose turn it is to probe.
--
-- Keys: the breakers' names, by when their entries expire; and the entries, as JSON.

local functions = {}

local function load(keys, name)
  local text = redis.call("HGET", keys[2], name)
  local entry = text and cjson.decode(text)
  return entry and entry.expires > redis_now and entry
end

local function save(keys, name, entry)
  for _, old in ipairs(redis.call("ZRANGEBYSCORE", keys[1], "-inf", exact(redis_now))) do
    redis.call("ZREM", keys[1], old)
    redis.call("HDEL", keys[2], old)
  end
  redis.call("ZADD", keys[1], exact(entry.expires), name)
  redis.call("HSET", keys[2], name, cjson.encode(entry))
  for _, key in ipairs(keys) do
    local lifetime = math.max(DAY, (entry.expires - redis_now) * 1000, redis.call("PTTL", key))
    redis.call("PEXPIRE", key, string.format("%d", lifetime))
  end
  publish(string.match(keys[1], "^.*:") .. "news", "")
end

-- Servers' clocks differ, so times go out as seconds from now.
local function told(name, entry)
  return entry and {
    name, entry.version, entry.server, entry.is_open, entry.rounds, entry.prober,
    entry.open_until - redis_now, entry.turn_until - redis_now, entry.expires - redis_now,
  }
end

function functions.read(keys)
  local found = {}
  for _, name in ipairs(redis.call("ZRANGEBYSCORE", keys[1], exact(redis_now), "+inf")) do
    found[#found + 1] = told(name, load(keys, name)) or nil
  end
  return found
end

-- Stores what a server decided `age` seconds ago, unless a later decision is known.
function functions.decide(keys, name, server, number, age, is_open, open_for, rounds, kept_for)
  local entry, version = load(keys, name), math.floor((redis_now - age) * 1000)
  if entry and entry.server == server then
    if entry.number >= number then return told(name, entry) end
    version = math.max(version, entry.version + 1)
  end
  if not entry or version > entry.version then
    entry = {
      version = version, server = server, number = number, is_open = is_open, rounds = rounds,
      open_until = redis_now + open_for, expires = redis_now + open_for + kept_for,
      prober = "", turn_until = redis_now + open_for,
    }
    save(keys, name, entry)
  end
  return told(name, entry)
end

-- Gives a server the turn to probe, or prolongs it, if it knows of the latest opening.
function functions.take_turn(keys, name, server, version, seconds)
  local entry = load(keys, name)
  if entry and entry.is_open and entry.version == version then
    if entry.prober == "" or entry.prober == server or entry.turn_until <= redis_now then
      entry.prober, entry.turn_until = server, redis_now + seconds
      entry.expires = math.max(entry.expires, entry.turn_until)
      save(keys, name, entry)
    end
  end
  return told(name, entry)
end

return functions
