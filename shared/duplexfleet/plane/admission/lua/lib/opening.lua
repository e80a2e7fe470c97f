-- The partition's part in an admission.

--#include keys: session_key
--#include constants: CHECKPOINT_WROTE_SUFFIX, DONE_SUFFIX
--#include redis/clock: now_ms
--#include redis/expiring_sets: KEY_TTL_MS
--#include redis/memory: ADMISSION_SHARE, free_bytes_below
--#include redis/pubsub: is_cluster
--#include redis/shards: partition_question, partition_update
--#include channel/expiry: expire_session_in
--#include channel/session: read_session
--#include channel/sides: NO_CHECKPOINT
--#include admission/workers: offer_session

local FIRST_FENCE = 1

-- Without a cluster, admit.lua reads the memory itself, and only for a caller who gets that far.
local peek_new_session = partition_question('peek_new_session', function(id)
  return { session = read_session(id), is_full = is_cluster and free_bytes_below(ADMISSION_SHARE) < 0 }
end)

-- Writes the session's hash, and then offers it to its worker. Each side is {id, lease_ms}.
--
-- The worker's lease starts before the worker has heard of the session. If it dies first, or the
-- offer is lost, the lease lapses, and the gateway gets another worker by an ordinary failover.
local store_session = partition_update('store_session', function(id, record, gateway, worker)
  if redis.call('EXISTS', session_key(id)) == 0 then
    for field, value in pairs(record) do redis.call('HSET', session_key(id), field, value) end
    for side, owner in pairs({ gateway = gateway, worker = worker }) do
      redis.call('HSET', session_key(id), side, owner.id, side .. '_fence', FIRST_FENCE,
        side .. '_until', now_ms + owner.lease_ms, side .. '_wrote', 0, side .. DONE_SUFFIX, 0)
    end
    redis.call('HSET', session_key(id), 'worker' .. CHECKPOINT_WROTE_SUFFIX, NO_CHECKPOINT)
  end
  expire_session_in(id, KEY_TTL_MS)
  offer_session(worker.id, id, worker.lease_ms)
end)
