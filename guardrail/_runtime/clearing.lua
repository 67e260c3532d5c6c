-- For tests: forgets all that a guard keeps in Redis.

local functions = {}

-- Deletes some of the keys that match, and returns the cursor for the rest. Other processes go on
-- using the secret and the clock's offset.
function functions.delete(keys, pattern, cursor)
  local found = redis.call("SCAN", cursor, "MATCH", pattern, "COUNT", 1000)
  for _, key in ipairs(found[2]) do
    if key ~= KEYS[1] and key ~= KEYS[2] then redis.call("DEL", key) end
  end
  return found[1]
end

return functions
