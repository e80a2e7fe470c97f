-- Sorted sets in which each member's score is the time at which it expires. Counts leave expired
-- members out, so whatever a dead process held becomes free without any clean-up.

--#include redis/clock: is_future, now_ms

-- How long a key lives after it was last renewed.
local KEY_TTL_MS = 60000

-- One call may renew hundreds of a set's members, and then extends the set's life only once.
local is_set_extended = {}

-- For members that last a lease or two. A member's expiry never moves back.
local function renew_member(key, id, expiry_ms)
  local is_new = redis.call('ZADD', key, 'GT', expiry_ms, id) == 1 -- The set itself may then be new too.
  if is_new or not is_set_extended[key] then redis.call('PEXPIRE', key, KEY_TTL_MS) end
  is_set_extended[key] = true
end

-- For members of any lifetime. The set lives as long as its last member.
local function set_member_expiry(key, id, expiry_ms)
  redis.call('ZADD', key, expiry_ms, id)
  if redis.call('PEXPIRETIME', key) < expiry_ms then redis.call('PEXPIREAT', key, expiry_ms) end
end

local function is_unexpired(key, id) return is_future(redis.call('ZSCORE', key, id)) end

local function count_unexpired(key) return redis.call('ZCOUNT', key, now_ms + 1, '+inf') end

local function list_unexpired(key) return redis.call('ZRANGE', key, now_ms + 1, '+inf', 'BYSCORE') end

local function remove_expired(key) redis.call('ZREMRANGEBYSCORE', key, '-inf', now_ms) end

-- Whether `id` is a member already, or could join within `limit`. A limit of 0 or nil is none.
local function has_room(key, id, limit)
  limit = tonumber(limit) or 0
  return limit == 0 or is_unexpired(key, id) or count_unexpired(key) < limit
end
