-- Reading a session's hash.

--#include keys: session_key
--#include redis/clock: now_ms

-- Makes a table of a list in which names and values alternate, starting at index `first`.
local function table_from(list, first)
  local fields = {}
  for i = first, #list, 2 do fields[list[i]] = list[i + 1] end
  return fields
end

-- The table is empty if Redis does not know the session. Its values are strings.
local function read_session(id) return table_from(redis.call('HGETALL', session_key(id)), 1) end

local function number_in(session, field) return tonumber(session[field]) or 0 end

-- `role` is a side or SUCCESSOR_FIELD. The process is compared as well as the fence, because a Redis that
-- has lost recent writes can give the same fence to a second process.
local function has_role(session, role, process, fence)
  return session[role] == process and session[role .. '_fence'] == fence
end

-- Ends a role's lease now, because its process is known to have left or died.
local function end_lease(id, role)
  redis.call('HSET', session_key(id), role .. '_until', now_ms, role .. '_left_at', now_ms)
end

-- Whether the lease was ended by `end_lease`, and did not just lapse. Any later lease has another
-- time, so the mark never needs clearing.
local function has_left(session, role)
  return session[role .. '_left_at'] ~= nil and session[role .. '_left_at'] == session[role .. '_until']
end

-- A side is present while its lease runs. The gateway's side stays present for longer: for `hold_ms`
-- if its client can resume on another gateway, and otherwise for `grace_ms`, in which a gateway that
-- has only stalled can come back. A side that has closed the session has 0 as its time.
local function is_present(session, side)
  local lease_until = number_in(session, side .. '_until')
  local extra_ms = side == 'gateway' and (session.hold_ms or not has_left(session, side) and session.grace_ms)
  return lease_until > 0 and lease_until + (extra_ms or 0) > now_ms
end
