-- Place a new session on a worker, or in line, or say why not. Capacity is counted from unexpired
-- leases. `terms` is JSON, and the arguments after it are the fields of the session's record.
-- Returns {'admitted', the session's fields}, {'waiting', error code if it gives up, position,
-- arrival, line} or {error code}.

local id, wanted, gateway, lease_ms = unpack(ARGV, 2, 5)
local terms, record = cjson.decode(ARGV[6]), {}
for i = 7, #ARGV, 2 do record[ARGV[i]] = ARGV[i + 1] end
local FIRST_FENCE, RATE_WINDOW_MS, BLOCKED_MS = 1, 60000, 100
local AFTER_EVERYONE_US = 2 ^ 53
local NOT_IN_LINE = 0 -- The position of a job, and of a caller who only waits for one to give way.

local function admitted() return { 'admitted', redis.call('HGETALL', session_key(id)) } end
if redis.call('EXISTS', session_key(id)) == 1 then return admitted() end

-- The caller's key.

local has_waited = terms.arrival_us ~= ''
local key = record.key and cjson.decode(redis.call('HGET', keys_key(), record.key) or '{"revoked_at":1}') or {}
if key.revoked_at then return { 'unauthorized' } end

local function is_within_rate()
  local connects = key_connects_key(record.key)
  redis.call('ZREMRANGEBYSCORE', connects, '-inf', now - RATE_WINDOW_MS)
  if redis.call('ZSCORE', connects, id) then return true end
  if redis.call('ZCARD', connects) >= key.connects_per_minute then return false end
  redis.call('ZADD', connects, now, id)
  redis.call('PEXPIRE', connects, RATE_WINDOW_MS)
  return true
end

if record.key and not record.is_job then
  if key.connects_per_minute and not has_waited and not is_within_rate() then return { 'rate_limited' } end
  redis.call('ZREMRANGEBYSCORE', key_leases_key(record.key), '-inf', now)
  if not has_room(key_leases_key(record.key), id, key.max_sessions) then return { 'too_many_sessions' } end
  record.key_sessions = key.max_sessions
end

local function is_allowed(model, kind)
  for _, name in ipairs(key.models or { kind }) do
    if name == model or name == kind then return true end
  end
  return false
end

local holder = redis.call('GET', name_key_of(record.tenant, record.name))
if holder then
  local namesake = read_session(holder)
  if is_future(namesake.gateway_until) and namesake.worker_until ~= LEFT_FOR_GOOD then
    return { 'duplicate_session' }
  end
end

-- Waiting.

local function limit(name) return tonumber(redis.call('HGET', limits_key(), name)) end
local max_waiting = limit('max_waiting') or terms.max_waiting
local arrival_us = has_waited and tonumber(terms.arrival_us) or clock[1] * 1000000 + clock[2]
local line = has_waited and terms.line or wanted

local function wait(refusal, position)
  if record.is_job then
    enter(waiting_jobs_key(), id .. line, now + lease_ms)
  else
    join_line(id, line, arrival_us, now + lease_ms)
    if record.key then enter(key_leases_key(record.key), id, now + lease_ms) end
  end
  return { 'waiting', refusal, position, string.format('%.0f', arrival_us), line }
end

-- Looking at every worker is costly. If a caller ahead has just found no slot, neither would this.
sweep_lines()
local ahead_in_line = callers_before({ [line] = true }, arrival_us)
local blocked_us, blocked_by, ahead_in_others = unpack(
  redis.call('HMGET', line_blocked_key(line), 'arrival_us', 'refusal', 'ahead_in_others'))
if has_waited and max_waiting > 0 and blocked_us and tonumber(blocked_us) <= arrival_us then
  return wait(blocked_by, record.is_job and NOT_IN_LINE or ahead_in_others + ahead_in_line + 1)
end

-- The workers that could serve it.

local workers = workers_that(function(worker)
  return worker.names[wanted] and is_allowed(worker.model, worker.kind)
end)
local kind = kind_of(wanted) or workers[1] and workers[1].kind
if not kind then return { 'model_not_found' } end
if not is_allowed(wanted, kind) and not has_waited then -- Some model of that kind may be allowed.
  line = workers[1] and workers[1].model
  for _, name in ipairs(key.models) do
    if not line and wanted == kind and kind_of(name) == kind then line = name end
  end
  if not line then return { 'model_not_allowed' } end
end

-- For each of their models: the room under the limits, the free slots, and who comes first.

local function room_under(bound, places)
  return bound and not record.is_job and bound - count_unexpired(places) or math.huge
end

local fleet_room = room_under(limit('max_sessions') or tonumber(record.max_sessions), leases_key())
local pools, within_limits, is_limited, ahead = {}, {}, record.key_sessions, nil
for _, worker in ipairs(workers) do
  if not pools[worker.model] then
    local model_limit = limit('model:' .. worker.model) or limit('model:' .. worker.kind)
    pools[worker.model] = { free = 0,
      room = math.min(fleet_room, room_under(model_limit, model_leases_key(worker.model))),
      ahead = callers_before(worker.names, record.is_job and AFTER_EVERYONE_US or arrival_us) }
  end
  local pool = pools[worker.model]
  pool.free = pool.free + worker.free
  is_limited, ahead = is_limited or pool.room < math.huge, math.min(ahead or pool.ahead, pool.ahead)
  if pool.room > pool.ahead then within_limits[#within_limits + 1] = worker end
end
-- Other gateways' sessions may not count again yet.
if is_limited and terms.is_settling then return { 'redis_unavailable' } end

local worker = least_loaded(within_limits, function(worker)
  return pools[worker.model].free > pools[worker.model].ahead
end)
if not worker then
  local refusal = #workers > 0 and 'at_capacity' or 'no_worker'
  if record.is_job then return wait(refusal, NOT_IN_LINE) end
  ahead_in_line = callers_before({ [line] = true }, arrival_us)
  ahead = ahead or ahead_in_line
  local has_a_slot_coming = #within_limits > 0 and make_way(within_limits, ahead + 1)
  publish()
  local is_in_line = has_waited or redis.call('ZSCORE', line_key(line), id)
  if max_waiting == 0 or not is_in_line and redis.call('ZCARD', waiting_key()) >= max_waiting then
    return has_a_slot_coming and wait(refusal, NOT_IN_LINE) or { refusal }
  end
  if has_waited and not has_a_slot_coming then
    redis.call('HSET', line_blocked_key(line), 'arrival_us', terms.arrival_us, 'refusal', refusal,
      'ahead_in_others', ahead - ahead_in_line)
    redis.call('PEXPIRE', line_blocked_key(line), BLOCKED_MS)
  end
  return wait(refusal, ahead + 1)
end

-- It has a slot.

-- The oldest recording of a closed session makes room. With none, this one is not recorded.
-- While a runner writes recordings to a folder, only those that it has written make room.
local function has_room_to_record()
  local recorded = redis.call('ZRANGE', recordings_key(), now + 1, '+inf', 'BYSCORE')
  if #recorded < terms.max_recordings then return true end
  local is_archiving = redis.call('EXISTS', archiver_key()) == 1
  for _, old in ipairs(recorded) do
    local session = read_session(old)
    local may_go = not is_archiving or redis.call('GET', exported_key(old)) == 'written'
    if may_go and not is_present(session, 'gateway') and not is_present(session, 'worker') then
      redis.call('DEL', recording_key(old))
      redis.call('ZREM', recordings_key(), old)
      redis.call('HDEL', session_key(old), 'recording_ms', 'recording_bytes', 'recorded_bytes')
      keep(old, math.max((tonumber(session.kept_until) or 0) - now, 0))
      return true
    end
  end
  if is_archiving then redis.call('INCR', archiver_key()) end
  return false
end

if not (record.recording_ms and has_room_to_record()) then
  record.recording_ms, record.recording_bytes = nil, nil
end
if limit('max_sessions') then record.max_sessions = nil end
record.model, record.kind = worker.model, worker.kind
leave_line(id, line)
for _, place in ipairs(places_of(record)) do enter(place.key, id, now + lease_ms) end
for field, value in pairs(record) do redis.call('HSET', session_key(id), field, value) end
redis.call('HSET', session_key(id),
  'gateway', gateway, 'gateway_fence', FIRST_FENCE, 'gateway_until', now + lease_ms,
  'gateway_wrote', 0, 'gateway_read', 0,
  'worker', worker.id, 'worker_fence', FIRST_FENCE, 'worker_until', worker.lease_until,
  'worker_wrote', 0, 'worker_read', 0, 'worker_saved', NO_CHECKPOINT)
redis.call('SET', name_key_of(record.tenant, record.name), id)
keep(id, KEEP_MS)
offer(worker, id)
publish()
return admitted()
