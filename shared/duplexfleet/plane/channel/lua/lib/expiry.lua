-- Setting how long a session's keys live, and its entries among control's.

--#include keys: gateway_checkpoint_key, input_key, job_sessions_key, name_key, output_key, recording_key
--#include keys: recordings_key, session_key, sessions_key, turns_key, worker_checkpoint_key
--#include redis/clock: now_ms
--#include redis/expiring_sets: set_member_expiry
--#include redis/shards: control_update

-- Each tenant has its own session names. A name has no slash, so no two pairs give the same key.
local function name_key_of(tenant, name) return name_key(tenant and tenant .. '/' .. name or name) end

-- Lists the session, and keeps its name for it. Either is written again if Redis has lost it.
local index_session = control_update('index_session', function(id, entry)
  local hash_expiry_ms = now_ms + entry.hash_ttl_ms
  local key = entry.name and name_key_of(entry.tenant, entry.name)
  if key and (redis.call('SET', key, id, 'NX') or redis.call('GET', key) == id) then
    redis.call('PEXPIREAT', key, hash_expiry_ms)
  end
  set_member_expiry(sessions_key(), id, hash_expiry_ms)
  if entry.is_job then set_member_expiry(job_sessions_key(), id, now_ms + entry.streams_ttl_ms) end
  if entry.is_recorded then set_member_expiry(recordings_key(), id, hash_expiry_ms) end
end)

-- Makes all of a session's keys expire `ttl_ms` from now. A recorded session keeps its recording,
-- its hash, its turns and its name until the recording's own retention has passed, if that is later.
-- Its entries in control last `min_index_ttl_ms` at least, if that is given.
local function expire_session_in(id, ttl_ms, min_index_ttl_ms)
  local name, tenant, is_job, recording_ms = unpack(
    redis.call('HMGET', session_key(id), 'name', 'tenant', 'is_job', 'recording_ms'))
  local hash_ttl_ms = math.max(ttl_ms, tonumber(recording_ms) or 0)
  local streams_expiry_ms, hash_expiry_ms = now_ms + ttl_ms, now_ms + hash_ttl_ms
  redis.call('HSET', session_key(id), 'kept_until', streams_expiry_ms)
  for _, key in ipairs({ input_key(id), output_key(id), gateway_checkpoint_key(id), worker_checkpoint_key(id) }) do
    redis.call('PEXPIREAT', key, streams_expiry_ms)
  end
  redis.call('PEXPIREAT', session_key(id), hash_expiry_ms)
  redis.call('PEXPIREAT', turns_key(id), hash_expiry_ms)
  if recording_ms then redis.call('PEXPIREAT', recording_key(id), hash_expiry_ms) end
  index_session(id, { name = name, tenant = tenant, is_job = is_job, is_recorded = recording_ms,
    hash_ttl_ms = math.max(hash_ttl_ms, min_index_ttl_ms or 0), streams_ttl_ms = ttl_ms })
end
