-- Place a session on a worker, or say why not. Capacity is counted from unexpired leases.
-- Returns {'admitted', fence} or {error code}.

local id, name, wanted, gateway, hold_ms, max_sessions = unpack(ARGV, 2)
local FIRST_FENCE = 1

if redis.call('EXISTS', session_key(id)) == 1 then return { 'admitted', FIRST_FENCE } end

local holder = redis.call('GET', name_key(name))
if holder then
  local leases = redis.call('HMGET', session_key(holder), 'gateway_until', 'worker_until')
  if is_future(leases[1]) and is_future(leases[2]) then return { 'duplicate_session' } end
end

local function is_alias(aliases)
  for alias in (aliases or ''):gmatch('%S+') do
    if alias == wanted then return true end
  end
end

local served, best = false, nil
for _, worker in ipairs(live_workers()) do
  local kind, model, slots, lease_ms, accepting, aliases = unpack(redis.call('HMGET',
    worker_key(worker), 'kind', 'model', 'slots', 'lease_ms', 'accepting', 'aliases'))
  if accepting == '1' and (kind == wanted or model == wanted or is_alias(aliases)) then
    served = true
    local taken = count_unexpired(worker_leases_key(worker))
    if taken < tonumber(slots) and (not best or taken / slots < best.load) then
      best = { id = worker, load = taken / slots, model = model, lease_ms = lease_ms }
    end
  end
end

if not served then
  return { is_future(redis.call('ZSCORE', models_key(), wanted)) and 'no_worker' or 'model_not_found' }
end
if not best or (max_sessions ~= '0' and count_unexpired(leases_key()) >= tonumber(max_sessions)) then
  return { 'at_capacity' }
end

local lease_until = now + best.lease_ms
redis.call('HSET', session_key(id),
  'name', name, 'model', best.model, 'opened_at', now,
  'gateway', gateway, 'gateway_fence', FIRST_FENCE, 'gateway_until', now + hold_ms,
  'gateway_wrote', 0, 'gateway_read', 0,
  'worker', best.id, 'worker_fence', FIRST_FENCE, 'worker_until', lease_until,
  'worker_wrote', 0, 'worker_read', 0)
redis.call('SET', name_key(name), id)
keep(id)
for _, key in ipairs({ leases_key(), worker_leases_key(best.id), worker_offers_key(best.id) }) do
  redis.call('ZADD', key, lease_until, id)
  redis.call('PEXPIRE', key, KEEP_MS)
end
notify(best.id, OFFER, id, 0, '')
publish()
return { 'admitted', FIRST_FENCE }
