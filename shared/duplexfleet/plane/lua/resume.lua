-- A gateway takes over a session for a client that has come back. `attempt` tells a repeat of this
-- call from another client's. Returns {'resumed', the session's fields} or {error code}.

local process, id, token_digest, attempt, lease_ms = unpack(ARGV, 2)
local session = read_session(id)

if not session.token_digest then return { 'session_resume_expired' } end
if session.token_digest ~= token_digest then return { 'invalid_resume_token' } end

if session.resumed_by ~= attempt then
  local has_checkpoint = (tonumber(session.gateway_saved) or NO_CHECKPOINT) ~= NO_CHECKPOINT
  if not is_present(session, 'gateway') then return { 'session_resume_expired' } end
  if not has_checkpoint then return { 'redis_unavailable' } end -- Its gateway may yet write it.
  if session.worker_until ~= LEFT_FOR_GOOD
    and not take_place(leases_key(), id, now + lease_ms, session.max_sessions) then
    return { 'at_capacity' }
  end
  take_side(id, session, 'gateway', process, session.gateway_fence + 1, now + lease_ms)
  redis.call('HSET', session_key(id), 'resumed_by', attempt)
  publish()
end
return { 'resumed', redis.call('HGETALL', session_key(id)) }
