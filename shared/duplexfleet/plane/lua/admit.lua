-- Place a new session on a worker, or in line, or say why not. Capacity is counted from unexpired
-- leases. `terms` is JSON, and the arguments after it are the fields of the session's record.
-- Returns {'admitted', the session's fields}, {'waiting', error code if it gives up, position,
-- arrival, line} or {error code}. A position of 0 is a short wait, for a job to give way.

local id, wanted, gateway, lease_ms = unpack(ARGV, 2, 5)
local terms, record = cjson.decode(ARGV[6]), {}
for i = 7, #ARGV, 2 do record[ARGV[i]] = ARGV[i + 1] end
local FIRST_FENCE, RATE_WINDOW_MS = 1, 60000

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

-- The workers that could serve it, and the line in which it would wait for them.

local workers = workers_that(function(worker)
  return worker.names[wanted] and is_allowed(worker.model, worker.kind)
end)
local kind, line = kind_of(wanted) or workers[1] and workers[1].kind, wanted
if not kind then return { 'model_not_found' } end
if not is_allowed(wanted, kind) then -- It may still use some model of the kind that it names.
  line = workers[1] and workers[1].model
  for _, name in ipairs(key.models) do
    if not line and wanted == kind and kind_of(name) == kind then line = name end
  end
  if not line then return { 'model_not_allowed' } end
end

local function limit(name) return tonumber(redis.call('HGET', limits_key(), name)) end
local function room_under(bound, places)
  return bound and not record.is_job and bound - count_unexpired(places) or math.huge
end

local fleet_room = room_under(limit('max_sessions') or tonumber(record.max_sessions), leases_key())
local arrival_us = has_waited and tonumber(terms.arrival_us) or clock[1] * 1000000 + clock[2]
local is_limited, within_limits, least_ahead = record.key_sessions, {}, math.huge
sweep_lines()
local has_lines = redis.call('EXISTS', waiting_key()) == 1
for _, worker in ipairs(workers) do
  local model_limit = limit('model:' .. worker.model) or limit('model:' .. worker.kind)
  local room = math.min(fleet_room, room_under(model_limit, model_leases_key(worker.model)))
  worker.ahead = has_lines and callers_before(worker.names, record.is_job and 2 ^ 53 or arrival_us) or 0
  is_limited = is_limited or room < math.huge
  least_ahead = math.min(least_ahead, worker.ahead)
  if room > worker.ahead then within_limits[#within_limits + 1] = worker end
end
-- Other gateways' sessions may not count again yet.
if is_limited and terms.is_settling then return { 'redis_unavailable' } end

local worker = least_loaded(within_limits, function(worker) return worker.free > worker.ahead end)
if not worker then
  local refusal, expiry = #workers > 0 and 'at_capacity' or 'no_worker', now + lease_ms
  local function waiting(position)
    return { 'waiting', refusal, position, string.format('%.0f', arrival_us), line }
  end
  if record.is_job then
    enter(waiting_jobs_key(), id .. line, expiry)
    return waiting(0)
  end
  local ahead = #workers > 0 and least_ahead or callers_before({ [line] = true }, arrival_us)
  local has_a_slot_coming = #within_limits > 0 and make_way(within_limits, ahead + 1)
  publish()
  local max_waiting = limit('max_waiting') or terms.max_waiting
  local may_wait = max_waiting > 0 and (has_waited
    or redis.call('ZSCORE', line_key(line), id) or redis.call('ZCARD', waiting_key()) < max_waiting)
  if not (may_wait or has_a_slot_coming) then return { refusal } end
  join_line(id, line, arrival_us, expiry)
  if record.key then enter(key_leases_key(record.key), id, expiry) end
  return waiting(may_wait and ahead + 1 or 0)
end

-- The oldest recording of a closed session makes room. With none, this one is not recorded.
local function has_room_to_record()
  local recorded = redis.call('ZRANGE', recordings_key(), now + 1, '+inf', 'BYSCORE')
  if #recorded < terms.max_recordings then return true end
  for _, old in ipairs(recorded) do
    local session = read_session(old)
    if not is_present(session, 'gateway') and not is_present(session, 'worker') then
      redis.call('DEL', recording_key(old))
      redis.call('ZREM', recordings_key(), old)
      redis.call('HDEL', session_key(old), 'recording_ms', 'recording_bytes', 'recorded_bytes')
      keep(old, math.max((tonumber(session.kept_until) or 0) - now, 0))
      return true
    end
  end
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
