-- Stores the description of a guard's rate limits, or with no argument returns it.
-- KEYS: where it lies. ARGV: the description, as JSON.

local A_DAY = 86400000
if ARGV[1] then
  return redis.call("SET", KEYS[1], ARGV[1], "PX", A_DAY)
end
return redis.call("GET", KEYS[1])
