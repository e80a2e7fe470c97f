-- Shared by every script. A session has two sides, 'gateway' and 'worker', with the same fields.

local KEEP_MS = 60000
local HISTORY_ENTRIES = 32 -- Left in a stream behind its reader, for an operator to look at.
local PEER = { gateway = 'worker', worker = 'gateway' }
local STREAM_KEY = { gateway = input_key, worker = output_key }

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Notices are gathered so that each process gets one message per script.
local outgoing = {}

local function notify(process, kind, id, seq, body)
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

-- Give all of a session's keys another KEEP_MS to live.
local function keep(id)
  local expiry = now + KEEP_MS
  redis.call('HSET', session_key(id), 'kept_until', expiry)
  for _, key in ipairs({ session_key(id), input_key(id), output_key(id) }) do
    redis.call('PEXPIREAT', key, expiry)
  end
  local name = name_key(redis.call('HGET', session_key(id), 'name'))
  if redis.call('GET', name) == id then redis.call('PEXPIREAT', name, expiry) end
end

local function is_future(time) return (tonumber(time) or 0) > now end

local function count_unexpired(key) return redis.call('ZCOUNT', key, now + 1, '+inf') end

local function live_workers()
  return redis.call('ZRANGE', workers_key(), now + 1, '+inf', 'BYSCORE')
end
