-- Place a new session on a worker, or say why not. Capacity is counted from unexpired leases.
-- The arguments after `lease_ms` are the fields of the session's record.
-- Returns {'admitted', fence, model} or {error code}.

local id, wanted, gateway, lease_ms = unpack(ARGV, 2, 5)
local FIRST_FENCE = 1
local record = {}
for i = 6, #ARGV, 2 do record[ARGV[i]] = ARGV[i + 1] end

local admitted_to = redis.call('HGET', session_key(id), 'model')
if admitted_to then return { 'admitted', FIRST_FENCE, admitted_to } end

local holder = redis.call('GET', name_key(record.name))
if holder then
  local namesake = read_session(holder)
  if is_future(namesake.gateway_until) and namesake.worker_until ~= LEFT_FOR_GOOD then
    return { 'duplicate_session' }
  end
end

local worker, is_served = choose_worker(function(worker)
  for alias in worker.aliases:gmatch('%S+') do
    if alias == wanted then return true end
  end
  return worker.kind == wanted or worker.model == wanted
end)
if not is_served then
  return { is_future(redis.call('ZSCORE', models_key(), wanted)) and 'no_worker' or 'model_not_found' }
end
if not worker or not take_place(leases_key(), id, now + lease_ms, record.max_sessions) then
  return { 'at_capacity' }
end

redis.call('HSET', session_key(id), 'model', worker.model,
  'gateway', gateway, 'gateway_fence', FIRST_FENCE, 'gateway_until', now + lease_ms,
  'gateway_wrote', 0, 'gateway_read', 0,
  'worker', worker.id, 'worker_fence', FIRST_FENCE, 'worker_until', worker.lease_until,
  'worker_wrote', 0, 'worker_read', 0, 'worker_saved', NO_CHECKPOINT, unpack(ARGV, 6))
redis.call('SET', name_key(record.name), id)
keep(id, KEEP_MS)
offer(worker, id)
publish()
return { 'admitted', FIRST_FENCE, worker.model }
