-- Shared by every script: who waits for a slot. There is a line for each name that is asked for,
-- and a member of `waiting` is a session's id followed by that name.

local ID_CHARS = 32

local function kind_of(name) return redis.call('HGET', kinds_key(), name) or BUILT_IN_KINDS[name] end

local function leave_line(id, name)
  redis.call('ZREM', waiting_key(), id .. name)
  redis.call('ZREM', waiting_jobs_key(), id .. name)
  if redis.call('ZREM', line_key(name), id) == 1 then redis.call('DEL', line_blocked_key(name)) end
end

local function join_line(id, name, arrival_us, expiry)
  enter(waiting_key(), id .. name, expiry)
  redis.call('ZADD', line_key(name), arrival_us, id)
  redis.call('PEXPIRE', line_key(name), KEEP_MS)
end

-- Whoever has stopped asking has left.
local function sweep_lines()
  for _, member in ipairs(redis.call('ZRANGE', waiting_key(), '-inf', now, 'BYSCORE')) do
    leave_line(member:sub(1, ID_CHARS), member:sub(ID_CHARS + 1))
  end
  redis.call('ZREMRANGEBYSCORE', waiting_jobs_key(), '-inf', now)
end

local function callers_before(names, arrival_us)
  local count = 0
  for name in pairs(names) do
    count = count + redis.call('ZCOUNT', line_key(name), '-inf', string.format('(%.0f', arrival_us))
  end
  return count
end
