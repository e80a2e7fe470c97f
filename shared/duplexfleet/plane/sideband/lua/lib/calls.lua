-- Finding a call, and waking those who serve it.
--
-- A sideband has two ends: 'call', on the call's gateway, and 'socket', on the gateway that has its
-- WebSocket. Each has the same fields in the sideband's hash, such as `call_wrote` and `socket_wrote`.

--#include keys: call_key, sideband_key
--#include constants: WAKE
--#include redis/notifications: notify
--#include channel/session: is_present, read_session

local CALL_VERSION = '1' -- It covers the keys of the call's sidebands too.
local OTHER_END = { call = 'socket', socket = 'call' }
local WAKE_TOPIC = { call = 1, socket = 2 } -- As in scripts.py. A call's own topic is 0.

-- Returns the call's gateway, or nil if there is no such call for this caller. `tenant` is empty for
-- a caller that has none, and `is_operator` is '1' or '0'.
local function gateway_of_call(id, tenant, is_operator)
  if redis.call('HGET', call_key(id), 'version') ~= CALL_VERSION then return end
  local session = read_session(id)
  if session.closed_at or not is_present(session, 'gateway') then return end
  if is_operator == '1' or (session.tenant or '') == tenant then return session.gateway end
end

local function wake_call(gateway, id) notify(gateway, WAKE, id, 0) end

local function wake_end(sideband, which)
  notify(redis.call('HGET', sideband_key(sideband), which), WAKE, sideband, WAKE_TOPIC[which])
end
