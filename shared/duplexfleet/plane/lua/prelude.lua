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

-- Give all of a session's keys this long to live.
local function keep(id, ms)
  local expiry = now + ms
  redis.call('HSET', session_key(id), 'kept_until', expiry)
  local name = redis.call('HGET', session_key(id), 'name')
  if name and redis.call('GET', name_key(name)) == id then
    redis.call('PEXPIREAT', name_key(name), expiry)
  end
  for _, key in ipairs({ session_key(id), input_key(id), output_key(id),
    gateway_checkpoint_key(id), worker_checkpoint_key(id) }) do
    redis.call('PEXPIREAT', key, expiry)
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

local function enter(key, id, expiry)
  redis.call('ZADD', key, 'GT', expiry, id)
  redis.call('PEXPIRE', key, KEEP_MS)
end

-- Renew a place among those that `limit` bounds, or take one if there is room. 0 is no limit.
local function take_place(key, id, expiry, limit)
  limit = tonumber(limit) or 0
  if limit > 0 and not is_future(redis.call('ZSCORE', key, id)) and count_unexpired(key) >= limit then
    return false
  end
  enter(key, id, expiry)
  return true
end

local function free_slot(worker, id)
  if not worker then return end
  for _, key in ipairs({ worker_leases_key(worker), worker_offers_key(worker), worker_trials_key(worker) }) do
    redis.call('ZREM', key, id)
  end
end

-- The least loaded worker that `suits` and has a free slot, and whether any suits at all.
local function choose_worker(suits)
  local best, any_suits = nil, false
  for _, id in ipairs(live_workers()) do
    local kind, model, slots, lease_ms, accepting, aliases = unpack(redis.call('HMGET',
      worker_key(id), 'kind', 'model', 'slots', 'lease_ms', 'accepting', 'aliases'))
    local worker = { id = id, kind = kind, model = model, aliases = aliases or '' }
    if accepting == '1' and suits(worker) then
      any_suits = true
      local taken = count_unexpired(worker_leases_key(id))
      if taken < tonumber(slots) and (not best or taken / slots < best.load) then
        worker.load, worker.lease_until = taken / slots, now + lease_ms
        best = worker
      end
    end
  end
  return best, any_suits
end

local function offer(worker, id)
  enter(worker_leases_key(worker.id), id, worker.lease_until)
  enter(worker_offers_key(worker.id), id, worker.lease_until)
  notify(worker.id, OFFER, id, 0)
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
