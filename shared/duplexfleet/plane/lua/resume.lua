-- A gateway takes over a session for a client that has come back. `call` tells a repeat of this call
-- from another. `attempt` is the client's own count, or 0: one that it has given up may arrive late.
-- Returns {'resumed', fence, the session's fields} or {error code}.

local process, id, token_digest, call, attempt, lease_ms = unpack(ARGV, 2)
local session = read_session(id)

if not session.token_digest then return { 'session_resume_expired' } end
if session.token_digest ~= token_digest then return { 'invalid_resume_token' } end

if session.resumed_by ~= call then
  if attempt ~= '0' and tonumber(attempt) <= (tonumber(session.resume_attempt) or 0) then
    return { 'invalid_session_resume' }
  end
  local has_checkpoint = (tonumber(session.gateway_saved) or NO_CHECKPOINT) ~= NO_CHECKPOINT
  if not is_present(session, 'gateway') then return { 'session_resume_expired' } end
  if not has_checkpoint then return { 'redis_unavailable' } end -- Its gateway may yet write it.
  if session.worker_until ~= LEFT_FOR_GOOD and not take_places(id, session, now + lease_ms) then
    return { 'at_capacity' }
  end
  take_side(id, session, 'gateway', process, session.gateway_fence + 1, now + lease_ms)
  redis.call('HSET', session_key(id), 'resumed_by', call, 'resume_attempt', attempt)
  publish()
end
return { 'resumed', tonumber(redis.call('HGET', session_key(id), 'gateway_fence')),
  redis.call('HGETALL', session_key(id)) }
