#!lua flags=allow-oom
-- Gives the gateway's side of a session to the gateway at which its client has come back.
-- Returns {'resumed', fence, the session's fields} or {error code}.
--
-- `request_id` is random, and shows when this very request is being repeated after a lost reply.
-- `attempt` is the client's own count of its attempts, or 0. An attempt that the client has given up
-- may arrive after a later one, and must not take the session from it.

--#include keys: session_key
--#include constants: CHECKPOINT_WROTE_SUFFIX
--#include redis/clock: now_ms
--#include redis/notifications: publish
--#include channel/session: is_present, number_in, read_session
--#include channel/sides: CLOSED_BY_SIDE, NO_CHECKPOINT
--#include admission/reservations: retake_reservations, terms_of
--#include failover/ownership: note_takeover, transfer_side

local process, id, token_digest, request_id, attempt, lease_ms = unpack(ARGV, 2)
local session = read_session(id)

if not session.token_digest then return { 'session_resume_expired' } end
if session.token_digest ~= token_digest then return { 'invalid_resume_token' } end

if session.resumed_by ~= request_id then
  if attempt ~= '0' and tonumber(attempt) <= number_in(session, 'resume_attempt') then
    return { 'invalid_session_resume' }
  end
  if not is_present(session, 'gateway') then return { 'session_resume_expired' } end
  -- Redis may have lost the checkpoint, and the last gateway may yet write it again. The client is
  -- given an error that makes it retry.
  local checkpoint_wrote_seq = tonumber(session['gateway' .. CHECKPOINT_WROTE_SUFFIX]) or NO_CHECKPOINT
  if checkpoint_wrote_seq == NO_CHECKPOINT then return { 'redis_unavailable' } end
  local is_reserved = session.worker_until == CLOSED_BY_SIDE or retake_reservations(id, terms_of(session), lease_ms)
  if not is_reserved then return { is_reserved == nil and 'redis_unavailable' or 'at_capacity' } end
  note_takeover(id, session, 'gateway', process, 'resume', session.gateway_until)
  transfer_side(id, session, 'gateway', process, session.gateway_fence + 1, now_ms + lease_ms)
  redis.call('HSET', session_key(id), 'resumed_by', request_id, 'resume_attempt', attempt)
  publish()
end
return { 'resumed', tonumber(redis.call('HGET', session_key(id), 'gateway_fence')),
  redis.call('HGETALL', session_key(id)) }
