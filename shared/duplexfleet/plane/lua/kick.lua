-- An operator ends a session. Returns whether it was open.

local id = ARGV[2]
local session = read_session(id)

if session.closed_at or not (is_present(session, 'gateway') or is_present(session, 'worker')) then
  return 0
end
if not is_future(session.gateway_until) then -- Its client is no longer waited for.
  redis.call('HSET', session_key(id), 'hold_ms', 0)
end
dismiss(id, session, 'kicked')
publish()
return 1
