#!lua flags=allow-oom
-- Gives a new session a slot on a worker, puts its caller in line, or refuses it. `admit`, at the
-- end, shows the steps. `options` is the JSON that `scripts.admit` makes, and the arguments after it
-- are the fields of the session's record.
--
-- Returns {'admitted', the session's fields}, {error code}, {'no_memory', whether in its partition}, or
-- {'waiting', the error code if the caller gives up, position, arrival, line}.

--#include keys: api_keys_key, fleet_reservations_key, key_connects_key, key_reservations_key, limits_key
--#include keys: line_blocked_key, line_key, model_reservations_key, recordings_key
--#include keys: waiting_jobs_key, waiting_key, worker_slots_key, workers_key
--#include redis/clock: is_future, now_ms, redis_time
--#include redis/expiring_sets: KEY_TTL_MS, count_unexpired, has_room, is_unexpired, remove_expired
--#include redis/expiring_sets: list_unexpired, renew_member, set_member_expiry
--#include redis/memory: ADMISSION_SHARE, free_bytes_below
--#include redis/notifications: publish
--#include channel/expiry: name_key_of
--#include channel/peek: peek_session
--#include channel/session: table_from
--#include channel/sides: CLOSED_BY_SIDE
--#include admission/lines: count_ahead, join_line, leave_line, sweep_lines
--#include admission/opening: peek_new_session, store_session
--#include admission/recordings: make_room_to_record
--#include admission/reservations: reservations_of
--#include admission/preemption: preempt_jobs
--#include admission/workers: accepting_workers, can_serve, free_slot, has_free_slots, kind_of, least_loaded
--#include admission/workers: read_worker, take_slot

local id, wanted_model, gateway, lease_ms = unpack(ARGV, 2, 5)
local options, record = cjson.decode(ARGV[6]), table_from(ARGV, 7)

local RATE_WINDOW_MS = 60000
local BLOCKED_MS = 100
local AFTER_EVERYONE_US = 2 ^ 53 -- The arrival of a job, which lets every caller go first.
local NOT_IN_LINE = 0 -- The position of a job, and of a caller who only waits for a preempted job to end.

local function runtime_limit(name) return tonumber(redis.call('HGET', limits_key(), name)) end

local lease_until = now_ms + lease_ms
local max_waiting = runtime_limit('max_waiting') or options.max_waiting
-- A caller who has waited brings its arrival and its line along, so it keeps its position even if
-- Redis has lost the line.
local has_waited = options.arrival_us ~= ''
local arrival_us = has_waited and tonumber(options.arrival_us) or redis_time[1] * 1000000 + redis_time[2]

-- The API key and the session's name.

-- A caller without a key has no limits. A key that Redis does not know counts as revoked.
local function read_api_key()
  if not record.key then return {} end
  local stored = redis.call('HGET', api_keys_key(), record.key)
  return stored and cjson.decode(stored) or { revoked_at = 1 }
end

-- Counts this connection once, and returns false if the key has used up its minute.
local function count_connection(api_key)
  local connects = key_connects_key(record.key)
  redis.call('ZREMRANGEBYSCORE', connects, '-inf', now_ms - RATE_WINDOW_MS)
  if redis.call('ZSCORE', connects, id) then return true end
  if redis.call('ZCARD', connects) >= api_key.connects_per_minute then return false end
  redis.call('ZADD', connects, now_ms, id)
  redis.call('PEXPIRE', connects, RATE_WINDOW_MS)
  return true
end

-- Counts the connection, and returns the error code with which the key is refused, or nil.
local function check_api_key(api_key)
  if api_key.revoked_at then return 'unauthorized' end
  if not record.key or record.is_job then return nil end
  if api_key.connects_per_minute and not has_waited and not count_connection(api_key) then return 'rate_limited' end
  remove_expired(key_reservations_key(record.key))
  if not has_room(key_reservations_key(record.key), id, api_key.max_sessions) then return 'too_many_sessions' end
end

local function may_use(api_key, model, kind)
  for _, name in ipairs(api_key.models or { kind }) do
    if name == model or name == kind then return true end
  end
  return false
end

-- Returns the error code with which the name is refused, or nil. A held session does not keep its
-- name, so that a client which has lost its resume token can start again.
local function check_name()
  local other_id = redis.call('GET', name_key_of(record.tenant, record.name))
  if not other_id or other_id == id then return nil end
  local other = peek_session(other_id)
  if not other then return 'redis_unavailable' end
  local is_being_stored = not next(other) and is_unexpired(fleet_reservations_key(), other_id)
  local is_open = is_future(other.gateway_until) and other.worker_until ~= CLOSED_BY_SIDE
  if is_being_stored or is_open then return 'duplicate_session' end
end

-- Waiting.

-- Records that the caller waits, and returns the reply that says so. The caller counts towards its
-- key's limit, so that one key cannot fill the line.
local function record_waiting(line, refusal, position)
  if record.is_job then
    renew_member(waiting_jobs_key(), id .. line, lease_until)
  else
    join_line(id, line, arrival_us, lease_until)
    if record.key then renew_member(key_reservations_key(record.key), id, lease_until) end
  end
  return { 'waiting', refusal, position, string.format('%.0f', arrival_us), line }
end

-- Reading the workers is costly, and each waiting caller asks many times a second. So a caller who
-- finds no slot marks its line as blocked for a moment, and those behind it do not look.
local function mark_blocked(line, refusal, ahead_in_other_lines)
  redis.call('HSET', line_blocked_key(line), 'arrival_us', options.arrival_us, 'refusal', refusal,
    'ahead_in_others', ahead_in_other_lines)
  redis.call('PEXPIRE', line_blocked_key(line), BLOCKED_MS)
end

-- Returns nil unless this caller waits in a line that is blocked ahead of it.
local function wait_if_blocked(line)
  if not (has_waited and max_waiting > 0) then return nil end
  local blocked_from_us, refusal, ahead_in_other_lines = unpack(
    redis.call('HMGET', line_blocked_key(line), 'arrival_us', 'refusal', 'ahead_in_others'))
  if not blocked_from_us or tonumber(blocked_from_us) > arrival_us then return nil end
  if record.is_job then return record_waiting(line, refusal, NOT_IN_LINE) end
  return record_waiting(line, refusal, ahead_in_other_lines + count_ahead({ [line] = true }, arrival_us) + 1)
end

-- A key may ask for a kind of which it may use only some models. Its caller then waits in the line
-- of one of those models, so that it does not hold up callers who can use the others. Returns nil
-- if the key may use none.
local function line_for(api_key, kind, workers)
  if may_use(api_key, wanted_model, kind) then return wanted_model end
  if workers[1] then return workers[1].model end
  for _, name in ipairs(api_key.models) do
    if wanted_model == kind and kind_of(name, options.built_in_kinds) == kind then return name end
  end
end

-- Capacity.

-- A run-time limit of 0 admits nobody. A flag's 0, which means no limit, is left out of the record.
local function room_under(limit, reservations_key)
  return limit and not record.is_job and limit - count_unexpired(reservations_key) or math.huge
end

-- Returns what the limits and the lines leave for this caller:
--   pools          for each model: its `workers`, its `room` under the limits, and the callers `ahead`
--   within_limits  the workers whose model has room for this caller after those ahead of it
--   fewest_ahead   the callers ahead for the model that has the fewest, or nil if there is no worker
--   is_limited     whether any limit applies to this caller
local function survey_capacity(workers)
  local fleet_limit = runtime_limit('max_sessions') or tonumber(record.max_sessions)
  local fleet_room = room_under(fleet_limit, fleet_reservations_key())
  local capacity = { pools = {}, within_limits = {}, is_limited = record.key_sessions }
  for _, worker in ipairs(workers) do
    local pool = capacity.pools[worker.model]
    if not pool then
      local model_limit = runtime_limit('model:' .. worker.model) or runtime_limit('model:' .. worker.kind)
      pool = {
        workers = {},
        room = math.min(fleet_room, room_under(model_limit, model_reservations_key(worker.model))),
        ahead = count_ahead(worker.names, record.is_job and AFTER_EVERYONE_US or arrival_us),
      }
      capacity.pools[worker.model] = pool
      capacity.is_limited = capacity.is_limited or pool.room < math.huge
      capacity.fewest_ahead = math.min(capacity.fewest_ahead or pool.ahead, pool.ahead)
    end
    table.insert(pool.workers, worker)
    if pool.room > pool.ahead then table.insert(capacity.within_limits, worker) end
  end
  return capacity
end

-- A caller may take a slot only if enough are left for everyone ahead of it.
local function choose_worker(capacity)
  return least_loaded(capacity.within_limits, function(worker)
    local pool = capacity.pools[worker.model]
    if pool.has_slot == nil then pool.has_slot = has_free_slots(pool.workers, pool.ahead + 1) end
    return pool.has_slot
  end)
end

local function wait_or_refuse(line, refusal, capacity)
  if record.is_job then return record_waiting(line, refusal, NOT_IN_LINE) end
  local ahead_in_line = count_ahead({ [line] = true }, arrival_us)
  local ahead = capacity.fewest_ahead or ahead_in_line
  local will_have_slot = #capacity.within_limits > 0 and preempt_jobs(capacity.within_limits, ahead + 1)
  local is_in_line = has_waited or redis.call('ZSCORE', line_key(line), id)
  if max_waiting == 0 or (not is_in_line and redis.call('ZCARD', waiting_key()) >= max_waiting) then
    -- There is no room in line, but a caller for whom a job is being preempted waits for that.
    return will_have_slot and record_waiting(line, refusal, NOT_IN_LINE) or { refusal }
  end
  if has_waited and not will_have_slot then mark_blocked(line, refusal, ahead - ahead_in_line) end
  return record_waiting(line, refusal, ahead + 1)
end

-- Opening the session.

-- All that counts towards a limit is taken here, in one step. On a cluster the session itself is
-- stored a moment later, and if that fails, what was taken lapses.
local function open_session(worker)
  if record.recording_ms and make_room_to_record(options.max_recordings) then
    set_member_expiry(recordings_key(), id, now_ms + KEY_TTL_MS)
  else
    record.recording_ms, record.recording_bytes = nil, nil
  end
  -- A run-time limit has replaced --max-sessions, so the flag must not count when it reacquires.
  if runtime_limit('max_sessions') then record.max_sessions = nil end
  record.model, record.kind = worker.model, worker.kind
  for _, reservation in ipairs(reservations_of(record)) do renew_member(reservation.key, id, lease_until) end
  take_slot(worker.id, id, worker.lease_ms)
  redis.call('SET', name_key_of(record.tenant, record.name), id, 'PX', KEY_TTL_MS)
  store_session(id, record, { id = gateway, lease_ms = lease_ms }, { id = worker.id, lease_ms = worker.lease_ms })
end

-- On a cluster, the reply to `open_session` can be lost before the session is stored. The caller must
-- not then be refused for the room that it has taken itself. That is rare, so it may look at every worker.
local function undo_earlier_opening()
  if redis.call('GET', name_key_of(record.tenant, record.name)) ~= id then return end
  redis.call('ZREM', fleet_reservations_key(), id)
  for _, worker_id in ipairs(list_unexpired(workers_key())) do
    local worker = is_unexpired(worker_slots_key(worker_id), id) and read_worker(worker_id)
    if worker then
      redis.call('ZREM', model_reservations_key(worker.model), id)
      free_slot(worker_id, id)
    end
  end
end

local function admitted(session)
  local fields = {}
  for field, value in pairs(session) do
    table.insert(fields, field)
    table.insert(fields, tostring(value))
  end
  return { 'admitted', fields }
end

local function admit()
  local partition = peek_new_session(id)
  if not partition then return { 'redis_unavailable' } end
  -- The session exists already if the reply to an earlier call was lost.
  if next(partition.session) then return admitted(partition.session) end
  undo_earlier_opening()

  local api_key = read_api_key()
  local refusal = check_api_key(api_key) or check_name()
  if refusal then return { refusal } end
  if not record.is_job then record.key_sessions = api_key.max_sessions end

  sweep_lines()
  local still_waiting = wait_if_blocked(options.line)
  if still_waiting then return still_waiting end

  local has_unable_worker = false
  local workers = accepting_workers(wanted_model, function(worker)
    if not may_use(api_key, worker.model, worker.kind) then return false end
    has_unable_worker = has_unable_worker or not can_serve(worker, record)
    return can_serve(worker, record)
  end)
  -- This caller must not wait in the model's line, where it would hold up those whom the other
  -- workers can serve.
  if has_unable_worker then
    if #workers == 0 then return { 'unsupported_modality' } end
    max_waiting = 0
  end
  local kind = kind_of(wanted_model, options.built_in_kinds) or (workers[1] and workers[1].kind)
  if not kind then return { 'model_not_found' } end
  local line = has_waited and options.line or line_for(api_key, kind, workers)
  if not line then return { 'model_not_allowed' } end

  if partition.is_full or free_bytes_below(ADMISSION_SHARE) < 0 then
    -- A job that was refused would be handed to a runner again at once, so it waits as for a slot.
    return record.is_job and record_waiting(line, 'at_capacity', NOT_IN_LINE)
      or { 'no_memory', partition.is_full and 1 or 0 }
  end
  local capacity = survey_capacity(workers)
  -- Just after an outage, other gateways may not have reacquired their reservations yet. The counts
  -- would be too low, and this session could take the room of one that is about to return.
  if capacity.is_limited and options.is_after_outage then return { 'redis_unavailable' } end
  local worker = choose_worker(capacity)
  if not worker then return wait_or_refuse(line, #workers > 0 and 'at_capacity' or 'no_worker', capacity) end

  open_session(worker)
  leave_line(id, line)
  return admitted(record)
end

local reply = admit()
publish()
return reply
