-- The script is the package's .lua files, joined: this one first, and batch.lua last. The others are
-- its parts. Each returns functions, which get the names of their keys and then their arguments.

local parts = {}
local HOUR = 3600000 -- milliseconds
local time = redis.call("TIME")
local redis_now = time[1] + time[2] / 1e6
local longest_lifetime = 0 -- of the keys that this call has written and the secret has hashed

-- JSON would keep only 14 digits of a number.
local function exact(number)
  return string.format("%.17g", number)
end

