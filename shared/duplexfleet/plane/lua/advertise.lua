-- A worker's heartbeat. The arguments after `held` are offers that it has already taken.
-- Returns {session, fence, is an heir, tenant, is a job} for each offer that still stands.

local worker, lease_ms, kind, model, slots, accepting, details, aliases, held = unpack(ARGV, 2, 10)
local REMEMBER_MODEL_MS = 7 * 86400000 -- A pool that scales to zero may stay there for days.

-- A Redis that has forgotten this worker's sessions would give their slots to others.
if redis.call('EXISTS', worker_key(worker)) == 0
  and count_unexpired(worker_leases_key(worker)) < tonumber(held) then
  return {}
end

redis.call('HSET', worker_key(worker), 'kind', kind, 'model', model, 'slots', slots,
  'lease_ms', lease_ms, 'accepting', accepting, 'details', details, 'aliases', aliases)
redis.call('PEXPIRE', worker_key(worker), lease_ms)
redis.call('ZADD', workers_key(), now + lease_ms, worker)

-- Remembered so that a model whose workers are down is told apart from a misspelt one.
for name in pairs(read_worker(worker).names) do
  redis.call('ZADD', models_key(), now + REMEMBER_MODEL_MS, name)
  redis.call('HSET', kinds_key(), name, kind)
end
for _, name in ipairs(redis.call('ZRANGE', models_key(), '-inf', now, 'BYSCORE')) do
  redis.call('HDEL', kinds_key(), name)
end
redis.call('PEXPIRE', models_key(), REMEMBER_MODEL_MS)
redis.call('PEXPIRE', kinds_key(), REMEMBER_MODEL_MS)
for _, key in ipairs({ models_key(), sessions_key(), job_sessions_key(), recordings_key() }) do
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
end

local offers_key = worker_offers_key(worker)
for _, key in ipairs({ workers_key(), leases_key(), model_leases_key(model), worker_leases_key(worker), offers_key }) do
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
  redis.call('PEXPIRE', key, KEEP_MS)
end

for i = 11, #ARGV do redis.call('ZREM', offers_key, ARGV[i]) end
local offers = {}
for _, id in ipairs(redis.call('ZRANGE', offers_key, 0, -1)) do
  local session = read_session(id)
  local tenant, is_job = session.tenant or '', session.is_job and 1 or 0
  if session.heir == worker and is_future(session.heir_until) then
    offers[#offers + 1] = { id, tonumber(session.heir_fence), 1, tenant, is_job }
  elseif session.worker == worker then
    offers[#offers + 1] = { id, tonumber(session.worker_fence), 0, tenant, is_job }
  end
end
return offers
