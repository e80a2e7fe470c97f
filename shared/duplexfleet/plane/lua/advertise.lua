-- A worker's heartbeat. The arguments after `aliases` are offers that it has already taken.
-- Returns {session, fence} for each offer that still stands.

local worker, lease_ms, kind, model, slots, accepting, details, aliases = unpack(ARGV, 2, 9)
local REMEMBER_MODEL_MS = 3600000

redis.call('HSET', worker_key(worker), 'kind', kind, 'model', model, 'slots', slots,
  'lease_ms', lease_ms, 'accepting', accepting, 'details', details, 'aliases', aliases)
redis.call('PEXPIRE', worker_key(worker), lease_ms)
redis.call('ZADD', workers_key(), now + lease_ms, worker)

-- Remembered so that a model whose workers are down is told apart from a misspelt one.
redis.call('ZADD', models_key(), now + REMEMBER_MODEL_MS, kind, now + REMEMBER_MODEL_MS, model)
for alias in aliases:gmatch('%S+') do redis.call('ZADD', models_key(), now + REMEMBER_MODEL_MS, alias) end
redis.call('ZREMRANGEBYSCORE', models_key(), '-inf', now)
redis.call('PEXPIRE', models_key(), REMEMBER_MODEL_MS)

local offers_key = worker_offers_key(worker)
for _, key in ipairs({ workers_key(), leases_key(), worker_leases_key(worker), offers_key }) do
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
  redis.call('PEXPIRE', key, KEEP_MS)
end

for i = 10, #ARGV do redis.call('ZREM', offers_key, ARGV[i]) end
local offers = {}
for _, id in ipairs(redis.call('ZRANGE', offers_key, 0, -1)) do
  local fence = redis.call('HGET', session_key(id), 'worker_fence')
  if fence then offers[#offers + 1] = { id, tonumber(fence) } end
end
return offers
