-- Charges all of a request's rate limits or none, or refunds them.
-- It mirrors core/rate.py and admission/bill.py: change them together.
--
-- KEYS: the agreed secret, then an account for each charge.
-- ARGV: the secret that hashed the keys ("" if it is the user's own); the time ("" for Redis's);
--       when the charges were spent ("" unless this is a refund); the charges, as JSON.

local HOUR = 3600000
local secret, refunded, charges = ARGV[1], tonumber(ARGV[3]), cjson.decode(ARGV[4])
local now, lingering = tonumber(ARGV[2]), HOUR -- keys expire by Redis's clock, whichever counts
if not now then
  local time = redis.call("TIME")
  now, lingering = time[1] + time[2] / 1e6, 1
end

-- A sliding window's account lists its slices, oldest first.
local window = {}

function window.read(slices)
  local account = { used = 0, slices = {} }
  for _, slice in ipairs(slices or {}) do
    if slice.expires > now and slice.count > 0 then
      table.insert(account.slices, slice)
      account.used = account.used + slice.count
    end
  end
  return account
end

function window.check(account, terms, cost)
  local excess = account.used + cost - terms.capacity
  if excess <= 0 then return 0 end
  for _, slice in ipairs(account.slices) do
    excess = excess - slice.count
    if excess <= 0 then return slice.expires - now end
  end
  return terms.span
end

function window.spend(account, terms, cost)
  local slices, number = account.slices, math.floor(now / terms.width)
  if cost == 0 then
    return terms.capacity - account.used, slices[1] and slices[1].expires - now or terms.span
  end
  -- If the clock was set back, the newest slice takes the request.
  if #slices == 0 or slices[#slices].number < number then
    table.insert(slices, { number = number, expires = now, count = 0 })
  end
  local slice = slices[#slices]
  slice.count, slice.expires = slice.count + cost, math.max(slice.expires, now + terms.span)
  return terms.capacity - account.used - cost, slices[1].expires - now
end

function window.refund(account, terms, cost)
  for _, slice in ipairs(account.slices) do
    if slice.number == math.floor(refunded / terms.width) and slice.count >= cost then
      slice.count = slice.count - cost
    end
  end
end

function window.stored(account)
  local newest = account.slices[#account.slices]
  return account.slices, newest and newest.expires - now or 0
end

-- A bucket is full again `debt` seconds after its latest request, `at`. A Unix time alone has too
-- few digits left to add up short intervals.
local bucket = {}

function bucket.read(account)
  return account or { at = now, debt = 0, refill = 0 }
end

local function full_in(account)
  return math.max(0, account.debt - (now - account.at))
end

function bucket.check(account, terms, cost)
  if cost > terms.capacity then return terms.never end
  local spare = terms.burst > 0 and terms.burst - cost or 0
  return math.max(0, full_in(account) - spare * terms.interval - terms.slack)
end

function bucket.spend(account, terms, cost)
  account.refill = cost * terms.interval
  account.debt, account.at = full_in(account) + account.refill, now
  local used = math.ceil((account.debt - terms.slack) / terms.interval)
  return terms.capacity - math.min(terms.capacity, used), account.debt
end

function bucket.refund(account, terms, cost)
  local least = account.at == refunded and 0 or account.refill
  account.debt = math.max(account.debt - cost * terms.interval, least)
end

function bucket.stored(account)
  return account, full_in(account)
end

local function save(place, charge)
  local value, seconds = charge.meter.stored(charge.account)
  local lifetime = math.min(math.ceil(seconds * 1000) + lingering, 1e13)
  redis.call("SET", KEYS[place + 1], cmsgpack.pack(value), "PX", string.format("%d", lifetime))
  -- The secret outlives every account, or a restart of all hosts would lose them.
  if secret ~= "" and redis.call("PTTL", KEYS[1]) < lifetime then
    redis.call("PEXPIRE", KEYS[1], string.format("%d", lifetime + HOUR))
  end
end

-- Redis would cut a number in a reply to a whole one.
local function exact(number)
  return string.format("%.17g", number)
end

if secret ~= "" then
  local agreed = redis.call("GET", KEYS[1])
  if not agreed then
    redis.call("SET", KEYS[1], secret, "PX", HOUR)
  elseif agreed ~= secret then
    return { agreed }
  end
end

for place, charge in ipairs(charges) do
  local packed = redis.call("GET", KEYS[place + 1])
  charge.meter = charge.terms.interval and bucket or window
  charge.account = charge.meter.read(packed and cmsgpack.unpack(packed))
end

if refunded then
  for place, charge in ipairs(charges) do
    charge.meter.refund(charge.account, charge.terms, charge.cost)
    save(place, charge)
  end
  return {}
end

local pace, furthest_over, longest = 0, nil, 0
for place, charge in ipairs(charges) do
  local wait = charge.cost > 0 and charge.meter.check(charge.account, charge.terms, charge.cost) or 0
  if wait <= charge.max_wait then
    pace = math.max(pace, wait)
  elseif wait - charge.max_wait > longest then
    furthest_over, longest = place, wait - charge.max_wait
  end
end
if furthest_over then
  return { 0, exact(longest), furthest_over, 0, exact(longest), exact(now) }
end

local tightest
for place, charge in ipairs(charges) do
  local remaining, reset_in = charge.meter.spend(charge.account, charge.terms, charge.cost)
  save(place, charge)
  if not tightest or remaining < tightest[4] then
    tightest = { 1, exact(pace), place, remaining, exact(reset_in), exact(now) }
  end
end
return tightest
