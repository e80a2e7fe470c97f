-- Shared by every script. A session has two sides, 'gateway' and 'worker', with the same fields.

local KEEP_MS = 60000
local HISTORY_ENTRIES = 32 -- Left in a stream behind its reader, for an operator to look at.
local PEER = { gateway = 'worker', worker = 'gateway' }
local STREAM_KEY = { gateway = input_key, worker = output_key }
local CHECKPOINT_KEY = { gateway = gateway_checkpoint_key, worker = worker_checkpoint_key }
local NO_CHECKPOINT = -1
local LEFT_FOR_GOOD = '0' -- As the time until which a side's lease runs.

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Notices are gathered so that each process gets one message per script.
local outgoing = {}

local function notify(process, kind, id, seq, body)
  if not process then return end
  body = body or ''
  local parts = outgoing[process] or {}
  outgoing[process] = parts
  parts[#parts + 1] = struct.pack('>Bc32I8I4', kind, id, seq, #body)
  parts[#parts + 1] = body
end

local function publish()
  for process, parts in pairs(outgoing) do
    redis.call('PUBLISH', doorbell_key(process), table.concat(parts))
  end
end

-- A name is its tenant's own. It has no slash, so no two pairs give one key.
local function name_key_of(tenant, name) return name_key(tenant and tenant .. '/' .. name or name) end

local function list_until(key, id, expiry)
  redis.call('ZADD', key, expiry, id)
  if redis.call('PEXPIRETIME', key) < expiry then redis.call('PEXPIREAT', key, expiry) end
end

-- Give all of a session's keys this long to live. A recording may outlast its streams.
local function keep(id, ms)
  local name, tenant, is_job, recording_ms = unpack(
    redis.call('HMGET', session_key(id), 'name', 'tenant', 'is_job', 'recording_ms'))
  local expiry, last_expiry = now + ms, now + math.max(ms, tonumber(recording_ms) or 0)
  redis.call('HSET', session_key(id), 'kept_until', expiry)
  for _, key in ipairs({ input_key(id), output_key(id), gateway_checkpoint_key(id), worker_checkpoint_key(id) }) do
    redis.call('PEXPIREAT', key, expiry)
  end
  if name and redis.call('GET', name_key_of(tenant, name)) == id then
    redis.call('PEXPIREAT', name_key_of(tenant, name), last_expiry)
  end
  redis.call('PEXPIREAT', session_key(id), last_expiry)
  list_until(sessions_key(), id, last_expiry)
  if is_job then list_until(job_sessions_key(), id, expiry) end
  if recording_ms then
    redis.call('PEXPIREAT', recording_key(id), last_expiry)
    list_until(recordings_key(), id, last_expiry)
  end
end

local function read_session(id)
  local session, flat = {}, redis.call('HGETALL', session_key(id))
  for i = 1, #flat, 2 do session[flat[i]] = flat[i + 1] end
  return session
end

local function is_future(time) return (tonumber(time) or 0) > now end

local function count_unexpired(key) return redis.call('ZCOUNT', key, now + 1, '+inf') end

local function live_workers()
  return redis.call('ZRANGE', workers_key(), now + 1, '+inf', 'BYSCORE')
end

-- `role` is a side or 'heir'. A fence alone would not do: a Redis that forgets issues it twice.
local function holds(session, role, process, fence)
  return session[role] == process and session[role .. '_fence'] == fence
end

-- A gateway that is gone counts as there for as long as its client may still resume.
local function is_present(session, side)
  local lease_until = tonumber(session[side .. '_until']) or 0
  return lease_until > 0 and lease_until + (side == 'gateway' and session.hold_ms or 0) > now
end

-- Have both sides end a session, with this error code.
local function dismiss(id, session, code)
  if redis.call('HSETNX', session_key(id), 'dismissal', code) == 1 then
    notify(session.gateway, CHANGED, id, 0)
    notify(session.worker, CHANGED, id, 0)
  end
end

-- Hand a side to another process. Whatever its last holder had left half written goes.
local function take_side(id, session, side, process, fence, lease_until)
  local key, generation = CHECKPOINT_KEY[side](id), tonumber(session[side .. '_generation']) or 0
  for _, field in ipairs(redis.call('HKEYS', key)) do
    if tonumber(field:match('^%d+')) > generation then redis.call('HDEL', key, field) end
  end
  redis.call('HSET', session_key(id), side, process, side .. '_fence', fence,
    side .. '_until', lease_until)
  keep(id, KEEP_MS)
  notify(session[side], CHANGED, id, 0)
  notify(session[PEER[side]], CHANGED, id, 0)
end
