#!lua flags=allow-oom
-- Unlists a worker and makes all of its leases lapse now, so that its sessions move at once. Returns
-- whether it did. A worker that is alive after all is as safe as one that froze: Redis refuses its
-- writes, and it reacquires the sessions that no other worker has taken.
--
-- A gateway that found the worker unsubscribed gives `listed_until`, as it saw it. Nothing happens if
-- the worker has advertised or subscribed since. A worker that gives up by itself leaves it empty.

--#include keys: worker_slots_key, workers_key
--#include redis/expiring_sets: list_unexpired
--#include redis/notifications: publish
--#include redis/subscriptions: is_subscribed
--#include failover/successors: end_worker_lease

local worker_id, listed_until = unpack(ARGV, 2)

local function has_shown_life()
  return redis.call('ZSCORE', workers_key(), worker_id) ~= listed_until or is_subscribed(worker_id)
end

if listed_until ~= '' and has_shown_life() then return 0 end
redis.call('ZREM', workers_key(), worker_id)
for _, id in ipairs(list_unexpired(worker_slots_key(worker_id))) do end_worker_lease(id, worker_id) end
publish()
return 1
