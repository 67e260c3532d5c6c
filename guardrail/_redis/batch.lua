-- Runs a batch of operations, and returns JSON: for each, whether it ran, and its reply or error;
-- and last the time.
-- If the servers have agreed on another secret, it runs none, and returns that secret.
--
-- KEYS: the agreed secret, the clock's offset, and then the keys of each operation.
-- ARGV: the secret that hashed the keys ("" if it is the user's own, or none was needed); the
--       operations as JSON, each with its number of keys, its function and its arguments;
--       and the time that it is at least.

local secret = ARGV[1]
if secret ~= "" then
  local agreed = redis.call("GET", KEYS[1])
  if not agreed then
    redis.call("SET", KEYS[1], secret, "PX", HOUR)
  elseif agreed ~= secret then
    return cjson.encode(agreed)
  end
end

local loaded, replies, last_key = {}, {}, 2
for number, operation in ipairs(cjson.decode(ARGV[2])) do
  local keys = { unpack(KEYS, last_key + 1, last_key + operation[1]) }
  local part, name = string.match(operation[2], "(.*)%.(.*)")
  loaded[part] = loaded[part] or parts[part]()
  passes, has_passed = false, passes
  local has_run, reply = pcall(loaded[part][name], keys, unpack(operation, 3))
  if not has_run and type(reply) == "table" then reply = reply.err end
  replies[number], last_key = { has_run, reply or false }, last_key + operation[1]
end

-- The secret and the offset outlive every key that depends on them, or a restart of all servers
-- would lose those.
local function outlive(key, lifetime)
  if redis.call("PTTL", key) < lifetime then
    redis.call("PEXPIRE", key, string.format("%d", lifetime + HOUR))
  end
end
if secret ~= "" then outlive(KEYS[1], longest_lifetime) end
if clock_offset then outlive(KEYS[2], math.max(longest_lifetime, DAY)) end
table.insert(replies, redis_now)
return cjson.encode(replies)
