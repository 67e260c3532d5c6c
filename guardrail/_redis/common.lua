-- The script is the package's .lua files, joined: this one first, and batch.lua last. The others are
-- its parts. Each returns functions, which get the names of their keys and then their arguments.

local parts = {}
local HOUR = 3600000 -- milliseconds
local DAY = 24 * HOUR
local longest_lifetime = 0 -- of the keys that this call has written and the secret has hashed

-- JSON would keep only 14 digits of a number.
local function exact(number)
  return string.format("%.17g", number)
end

-- The time goes on when Redis's clock is set back, or a replica whose clock is behind takes over.
-- The worker knows how late it must be at least, and the difference is kept for all.
local time, clock_offset = redis.call("TIME"), tonumber(redis.call("GET", KEYS[2]))
local redis_now, earliest = time[1] + time[2] / 1e6 + (clock_offset or 0), tonumber(ARGV[3])
if redis_now < earliest - 0.1 then
  clock_offset, redis_now = (clock_offset or 0) + earliest - redis_now, earliest
  redis.call("SET", KEYS[2], exact(clock_offset), "PX", DAY)
end

-- Whether the request of this operation, and of the one before it, may go on to its next gate.
local passes, has_passed = false, false

-- Where an ACL allows no channels, workers ask instead.
local function publish(channel, message)
  redis.pcall("PUBLISH", channel, message)
end

