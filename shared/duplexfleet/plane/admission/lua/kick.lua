#!lua flags=allow-oom
-- Has both sides end a session with `error_code`, as for an operator. Returns whether the session was open.

--#include keys: session_key
--#include redis/clock: is_future
--#include redis/notifications: publish
--#include channel/session: is_present, read_session
--#include admission/termination: terminate

local id, error_code = unpack(ARGV, 2)
local session = read_session(id)

if session.closed_at or not (is_present(session, 'gateway') or is_present(session, 'worker')) then
  return 0
end
-- A held session has no gateway to close it, so the time to resume, or to come back, is ended here.
if not is_future(session.gateway_until) then redis.call('HSET', session_key(id), 'hold_ms', 0) end
terminate(id, error_code)
publish()
return 1
