-- Spends from all of a request's rate limits or none; or charges, refunds, reads or resets them.
-- It mirrors algorithms.py, calendar.py and spending.py: change them together.
--
-- Redis may evict a key, or lose it in a restart. So a server sends along what it has last seen of a
-- bucket (sightings.py), and that is restored if the key is not the one that it saw. To tell, a key
-- holds after its bucket when it was `born`, and how much has been `restored` to it. Then come its
-- undecided requests (undecided.py). Earlier versions read past all of those, and drop them.
-- A key that is born at 0 takes nothing back, as after a reset.

local functions = {}
local LINGERING = 5 -- seconds, as a busy worker sees a bucket late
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
  bucket.used = bucket.used + cost
  return window.left(bucket, terms)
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

-- Returns what is used, in how long all of it is free, and in how long how much is first.
function window.seen(bucket)
  local first = bucket.slices[1] or { expires = now, count = 0 }
  return bucket.used, select(2, window.stored(bucket)), first.expires - now, first.count
end

function window.restore(bucket, terms, count, seen)
  local last = math.min(count, seen.used - seen.first)
  for _, part in ipairs({ { count - last, seen.first_in }, { last, seen.clear_in } }) do
    if part[1] > 0 then
      local expires = now + part[2]
      local number = math.floor((expires - terms.span) / terms.width)
      table.insert(bucket.slices, { number = number, expires = expires, count = part[1] })
    end
  end
  table.sort(bucket.slices, function(one, other) return one.expires < other.expires end)
  bucket.used = bucket.used + count
end

-- A token bucket is full again `debt` seconds after its latest request, `at`. A Unix time alone has too
-- few digits left to add up short intervals.
local tokens = {}
local MOST_TURNS = 52 -- that `vacated` has a bit for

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
  if full_in(bucket) == 0 then
    bucket.began, bucket.vacated = now, nil
  elseif bucket.vacated then
    bucket.vacated = bucket.vacated * 2 ^ math.min(cost, MOST_TURNS) % 2 ^ MOST_TURNS
  end
  bucket.refill = cost * terms.interval
  bucket.debt, bucket.at = full_in(bucket) + bucket.refill, now
  return tokens.left(bucket, terms)
end

local function give_up_turn(bucket, terms, cost, wait)
  local room = terms.burst > 0 and terms.burst or cost
  local later = math.floor((bucket.at - refunded + bucket.debt - wait) / terms.interval - room + 0.5)
  if later < 0 or (wait == 0 and terms.burst > 0) then return end
  local free, vacated = 0, bucket.vacated or 0
  if later == 0 then
    free, vacated = cost, math.floor(vacated / 2 ^ math.min(cost, MOST_TURNS))
  elseif later + cost <= MOST_TURNS then
    for turn = later, later + cost - 1 do
      if math.floor(vacated / 2 ^ turn) % 2 == 0 then vacated = vacated + 2 ^ turn end
    end
  end
  while vacated % 2 == 1 do free, vacated = free + 1, math.floor(vacated / 2) end
  bucket.debt, bucket.vacated = bucket.debt - free * terms.interval, vacated
end

function tokens.refund(bucket, terms, cost, wait)
  if terms.paces and (terms.burst == 0 or full_in(bucket) > terms.burst * terms.interval + terms.slack) then
    return give_up_turn(bucket, terms, cost, wait)
  end
  if refunded < (bucket.began or 0) then return end
  if bucket.at == refunded and bucket.refill == cost * terms.interval then bucket.refill = 0 end
  bucket.debt = math.max(bucket.debt - cost * terms.interval, math.min(bucket.refill, bucket.debt))
end

function tokens.stored(bucket)
  return bucket, full_in(bucket)
end

function tokens.seen(bucket, terms)
  return full_in(bucket) / terms.interval, full_in(bucket), 0, 0
end

function tokens.restore(bucket, terms, count, seen)
  bucket.debt, bucket.at = full_in(bucket) + math.min(count * terms.interval, seen.clear_in), now
end

-- A calendar window's bucket lasts until a server's clock has passed the end of its period. Servers
-- whose clocks are behind then count in the next one too, so a period never begins twice. `ends` is
-- by Redis's clock, and bounds what a server with a wrong date can do.
local calendar = {}

local function ends_in(bucket, terms)
  return math.min(bucket.period_ends - terms.unix, bucket.ends + math.min(terms.span, HOUR / 1000) - now)
end

function calendar.read(bucket, terms)
  if bucket then
    -- Version 0.1.0 stores only `ends`.
    local ends = terms.unix + bucket.ends - now
    if not bucket.period_ends and math.abs(ends - terms.period_ends) < terms.span / 2 then
      ends = terms.period_ends
    end
    bucket.period_ends = bucket.period_ends or ends
    if ends_in(bucket, terms) > 0 then return bucket end
  end
  local ends = now + (terms.period_ends - terms.unix)
  return { began = now, ends = ends, period_ends = terms.period_ends, used = 0 }
end

function calendar.wait(bucket, terms, cost)
  return bucket.used + cost > terms.capacity and ends_in(bucket, terms) or 0
end

function calendar.left(bucket, terms)
  return terms.capacity - bucket.used, ends_in(bucket, terms)
end

function calendar.spend(bucket, terms, cost)
  bucket.used = bucket.used + cost
  return calendar.left(bucket, terms)
end

function calendar.refund(bucket, terms, cost)
  if refunded >= bucket.began then bucket.used = math.max(0, bucket.used - cost) end
end

function calendar.stored(bucket, terms)
  return bucket, bucket.ends + math.min(terms.span, HOUR / 1000) - now
end

function calendar.seen(bucket, terms)
  return bucket.used, ends_in(bucket, terms), 0, 0
end

function calendar.restore(bucket, terms, count, seen)
  if ends_in(bucket, terms) < seen.clear_in + terms.span / 2 then bucket.used = bucket.used + count end
end

-- A key never expires sooner than it would have, or a server would take it for evicted.
local function save(claim, at_least)
  local value, seconds = claim.algorithm.stored(claim.bucket, claim.terms)
  seconds = math.max(seconds, at_least or 0)
  local lifetime = math.ceil((seconds + math.min(seconds, LINGERING)) * 1000) + claim.lingering
  lifetime = math.min(math.max(lifetime, redis.call("PTTL", claim.key)), 1e13)
  local packed = cmsgpack.pack(value, claim.born, claim.restored, claim.undecided, claim.decided_by)
  redis.call("SET", claim.key, packed, "PX", string.format("%d", lifetime))
  longest_lifetime = math.max(longest_lifetime, lifetime)
end

local function read_claim(key, terms, cost, max_wait, seen, decided_in)
  local claim = { key = key, terms = terms, cost = cost, max_wait = max_wait, decided_in = decided_in }
  local packed, stored, born, restored, undecided, decided_by = redis.call("GET", key)
  if packed then stored, born, restored, undecided, decided_by = cmsgpack.unpack(packed) end
  claim.undecided, claim.decided_by = (decided_by or 0) > now and undecided or 0, decided_by or 0
  claim.born = packed and (born or 0) or math.floor(redis_now * 1e6) % 1e13 + 1
  claim.algorithm = terms.interval and tokens or terms.period_ends and calendar or window
  claim.bucket, claim.restored = claim.algorithm.read(stored, terms), restored or 0
  -- What several servers have seen is largely the same, so only the most of it counts.
  if seen and claim.born ~= 0 and claim.born ~= seen.born and seen.used > claim.restored then
    claim.algorithm.restore(claim.bucket, terms, seen.used - claim.restored, seen)
    claim.was_dropped, claim.restored = true, seen.used
  end
  return claim
end

local function left_of(claim)
  local left, resets_in = claim.algorithm.left(claim.bucket, claim.terms)
  if left <= 0 then left, resets_in = 0, claim.algorithm.wait(claim.bucket, claim.terms, 1) end
  return { exact(left), exact(resets_in) }
end

-- Returns whether it was allowed; the delay; the number of the deciding claim; what that has left,
-- or after a refusal how many of its requests are undecided; in how long it has more; and the time.
local function spend(claims, is_charge)
  local delay, furthest_over, longest = 0, nil, 0
  for number, claim in ipairs(claims) do
    local wait = claim.algorithm.wait(claim.bucket, claim.terms, claim.cost)
    claim.wait = wait
    if wait <= claim.max_wait then
      delay = math.max(delay, wait)
    elseif wait - claim.max_wait > longest then
      furthest_over, longest = number, wait - claim.max_wait
    end
  end
  if furthest_over and not is_charge then
    return { false, 0, furthest_over, claims[furthest_over].undecided, longest, 0 }
  end

  local tightest, least, soonest
  for number, claim in ipairs(claims) do
    local remaining, resets_in = claim.algorithm.spend(claim.bucket, claim.terms, claim.cost)
    if claim.decided_in then claim.undecided, claim.decided_by = claim.undecided + 1, now + claim.decided_in end
    save(claim)
    if not tightest or remaining < least then tightest, least, soonest = number, remaining, resets_in end
  end
  passes = delay == 0
  return { true, delay, tightest, least, soonest, exact(now) }
end

-- Keys: a bucket for each claim. A claim has its limit's terms, its cost, its longest wait, what was
-- last seen of it, and for how long it counts as undecided. In a refund the wait is the one that it had,
-- and a cost of 0 only decides it.
-- `action` is "spend", "charge", "refund", "left" or "reset". After what `spend`
-- returns comes, for each claim, its wait, whether it was dropped, when it was born, and what there is to see.
function functions.apply(keys, action, claims, own_time, spent_at, follows)
  if follows and not has_passed then return false end -- its keys may be another rate's
  now, refunded = own_time or redis_now, spent_at
  for number, given in ipairs(claims) do
    claims[number] = read_claim(keys[number], unpack(given))
    claims[number].lingering = own_time and HOUR or 1 -- keys expire by Redis's clock, whichever counts
  end
  local is_spending = action == "spend" or action == "charge"
  local reply = is_spending and spend(claims, action == "charge") or {}
  for _, claim in ipairs(claims) do
    local algorithm, terms = claim.algorithm, claim.terms
    if is_spending then
      if claim.was_dropped and not reply[1] then save(claim) end
      table.insert(reply, { exact(claim.wait), claim.was_dropped or false, claim.born, algorithm.seen(claim.bucket, terms) })
    elseif action == "refund" then
      if claim.cost > 0 then algorithm.refund(claim.bucket, terms, claim.cost, claim.max_wait) end
      if claim.decided_in then claim.undecided = math.max(0, claim.undecided - 1) end
      save(claim)
    elseif action == "reset" then
      claim.bucket, claim.born = algorithm.read(nil, terms), 0
      save(claim, terms.span or math.min(terms.capacity * terms.interval + terms.never, 1e9))
    else
      table.insert(reply, left_of(claim))
    end
  end
  return reply
end

-- Returns what the counts of one name are counts of (meanings.py). The given text is stored if there is
-- none, or if it `replaces` it.
function functions.meanings(keys, text, seconds, replaces, follows)
  local stored = not replaces and redis.call("GET", keys[1]) or text
  passes, text = stored == text and (has_passed or not follows), stored
  redis.call("SET", keys[1], text, "PX", string.format("%d", seconds * 1000))
  longest_lifetime = math.max(longest_lifetime, seconds * 1000)
  return text
end

return functions
