-- Spends from all of a request's rate limits or none; or charges, refunds, reads or resets them.
-- It mirrors algorithms.py, calendar.py and spending.py: change them together.

local functions = {}
local now, refunded -- the time of the operation, and for a refund when the claims were spent

-- A sliding window's bucket lists its slices, oldest first.
local window = {}

function window.read(slices)
  local bucket = { used = 0, slices = {} }
  for _, slice in ipairs(slices or {}) do
    if slice.expires > now and slice.count > 0 then
      table.insert(bucket.slices, slice)
      bucket.used = bucket.used + slice.count
    end
  end
  return bucket
end

function window.wait(bucket, terms, cost)
  local excess = bucket.used + cost - terms.capacity
  if excess <= 0 then return 0 end
  for _, slice in ipairs(bucket.slices) do
    excess = excess - slice.count
    if excess <= 0 then return slice.expires - now end
  end
  return terms.span
end

function window.left(bucket, terms)
  return terms.capacity - bucket.used, bucket.slices[1] and bucket.slices[1].expires - now or 0
end

function window.spend(bucket, terms, cost)
  local slices, number = bucket.slices, math.floor(now / terms.width)
  -- If the clock was set back, the newest slice takes the request.
  if #slices == 0 or slices[#slices].number < number then
    table.insert(slices, { number = number, expires = now, count = 0 })
  end
  local slice = slices[#slices]
  slice.count, slice.expires = slice.count + cost, math.max(slice.expires, now + terms.span)
  return terms.capacity - bucket.used - cost, slices[1].expires - now
end

function window.refund(bucket, terms, cost)
  for _, slice in ipairs(bucket.slices) do
    if slice.number == math.floor(refunded / terms.width) and slice.count >= cost then
      slice.count = slice.count - cost
    end
  end
end

function window.stored(bucket)
  local newest = bucket.slices[#bucket.slices]
  return bucket.slices, newest and newest.expires - now or 0
end

-- A token bucket is full again `debt` seconds after its latest request, `at`. A Unix time alone has too
-- few digits left to add up short intervals.
local tokens = {}

local function full_in(bucket)
  return math.max(0, bucket.debt - (now - bucket.at))
end

function tokens.read(bucket, terms)
  bucket = bucket or { at = now, debt = 0, refill = 0 }
  if bucket.interval and bucket.interval ~= terms.interval then
    -- The tokens that are owed come at the new rate, from the latest request on.
    local ratio = terms.interval / bucket.interval
    bucket.debt, bucket.refill = bucket.debt * ratio, bucket.refill * ratio
  end
  bucket.interval = terms.interval
  return bucket
end

function tokens.wait(bucket, terms, cost)
  if cost > terms.capacity then return terms.never end
  local spare = terms.burst > 0 and terms.burst - cost or 0
  return math.max(0, full_in(bucket) - spare * terms.interval - terms.slack)
end

function tokens.left(bucket, terms)
  local used = math.ceil((full_in(bucket) - terms.slack) / terms.interval)
  return terms.capacity - math.min(terms.capacity, used), full_in(bucket)
end

function tokens.spend(bucket, terms, cost)
  bucket.refill = cost * terms.interval
  bucket.debt, bucket.at = full_in(bucket) + bucket.refill, now
  return tokens.left(bucket, terms)
end

function tokens.refund(bucket, terms, cost)
  local least = bucket.at == refunded and 0 or bucket.refill
  bucket.debt = math.max(bucket.debt - cost * terms.interval, math.min(least, bucket.debt))
end

function tokens.stored(bucket)
  return bucket, full_in(bucket)
end

-- A calendar window's bucket lasts until the end of the period in which it began.
local calendar = {}

function calendar.read(bucket, terms)
  if bucket and now < bucket.ends then return bucket end
  return { began = now, ends = now + terms.ends_in, used = 0 }
end

function calendar.wait(bucket, terms, cost)
  return bucket.used + cost > terms.capacity and bucket.ends - now or 0
end

function calendar.left(bucket, terms)
  return terms.capacity - bucket.used, bucket.ends - now
end

function calendar.spend(bucket, terms, cost)
  bucket.used = bucket.used + cost
  return calendar.left(bucket, terms)
end

function calendar.refund(bucket, terms, cost)
  if refunded >= bucket.began then bucket.used = math.max(0, bucket.used - cost) end
end

function calendar.stored(bucket)
  return bucket, bucket.ends - now
end

local function save(claim, lingering)
  local value, seconds = claim.algorithm.stored(claim.bucket)
  local lifetime = math.min(math.ceil(seconds * 1000) + lingering, 1e13)
  redis.call("SET", claim.key, cmsgpack.pack(value), "PX", string.format("%d", lifetime))
  longest_lifetime = math.max(longest_lifetime, lifetime)
end

local function left_of(claim)
  local left, resets_in = claim.algorithm.left(claim.bucket, claim.terms)
  if left <= 0 then left, resets_in = 0, claim.algorithm.wait(claim.bucket, claim.terms, 1) end
  return { exact(left), exact(resets_in) }
end

-- Returns whether it was allowed; the delay; the number of the deciding claim; what that has left,
-- and in how long it has more; and the time.
local function spend(claims, is_charge, lingering)
  local delay, furthest_over, longest = 0, nil, 0
  for number, claim in ipairs(claims) do
    local wait = claim.algorithm.wait(claim.bucket, claim.terms, claim.cost)
    if wait <= claim.max_wait then
      delay = math.max(delay, wait)
    elseif wait - claim.max_wait > longest then
      furthest_over, longest = number, wait - claim.max_wait
    end
  end
  if furthest_over and not is_charge then return { false, 0, furthest_over, 0, longest, 0 } end

  local tightest, least, soonest
  for number, claim in ipairs(claims) do
    local remaining, resets_in = claim.algorithm.spend(claim.bucket, claim.terms, claim.cost)
    save(claim, lingering)
    if not tightest or remaining < least then tightest, least, soonest = number, remaining, resets_in end
  end
  return { true, delay, tightest, least, soonest, exact(now) }
end

-- Keys: a bucket for each claim. A claim has its limit's terms, its cost and its longest wait.
-- `action` is "spend", "charge", "refund", "left" or "reset".
function functions.apply(keys, action, claims, own_time, spent_at)
  now, refunded = own_time or redis_now, spent_at
  local lingering = own_time and HOUR or 1 -- keys expire by Redis's clock, whichever counts
  for number, given in ipairs(claims) do
    local key, terms = keys[number], given[1]
    local packed = redis.call("GET", key)
    local algorithm = terms.interval and tokens or terms.ends_in and calendar or window
    local bucket = algorithm.read(packed and cmsgpack.unpack(packed), terms)
    claims[number] =
      { key = key, terms = terms, cost = given[2], max_wait = given[3], algorithm = algorithm, bucket = bucket }
  end
  if action == "spend" or action == "charge" then return spend(claims, action == "charge", lingering) end

  local reply = {}
  for number, claim in ipairs(claims) do
    if action == "refund" then
      claim.algorithm.refund(claim.bucket, claim.terms, claim.cost)
      save(claim, lingering)
    elseif action == "reset" then
      redis.call("DEL", claim.key)
    else
      reply[number] = left_of(claim)
    end
  end
  return reply
end

return functions
