-- Runs a batch of operations, and returns JSON: for each, whether it ran, and its reply or error.
-- If the servers have agreed on another secret, it runs none, and returns that secret.
--
-- KEYS: the agreed secret, and then the keys of each operation.
-- ARGV: the secret that hashed the keys ("" if it is the user's own, or none was needed); and the
--       operations as JSON, each with its number of keys, its function and its arguments.

local secret = ARGV[1]
if secret ~= "" then
  local agreed = redis.call("GET", KEYS[1])
  if not agreed then
    redis.call("SET", KEYS[1], secret, "PX", HOUR)
  elseif agreed ~= secret then
    return cjson.encode(agreed)
  end
end

local loaded, replies, last_key = {}, {}, 1
for number, operation in ipairs(cjson.decode(ARGV[2])) do
  local keys = { unpack(KEYS, last_key + 1, last_key + operation[1]) }
  local part, name = string.match(operation[2], "(.*)%.(.*)")
  loaded[part] = loaded[part] or parts[part]()
  local has_run, reply = pcall(loaded[part][name], keys, unpack(operation, 3))
  if not has_run and type(reply) == "table" then reply = reply.err end
  replies[number], last_key = { has_run, reply or false }, last_key + operation[1]
end

-- The secret outlives every key that it hashed, or a restart of all servers would lose them.
if secret ~= "" and redis.call("PTTL", KEYS[1]) < longest_lifetime then
  redis.call("PEXPIRE", KEYS[1], string.format("%d", longest_lifetime + HOUR))
end
return cjson.encode(replies)
