-- Renewing the slot and the reservations of a session whose lease is being renewed.

--#include keys: fleet_reservations_key, worker_slots_key
--#include redis/clock: now_ms
--#include redis/expiring_sets: is_unexpired, renew_member
--#include redis/pubsub: is_cluster
--#include redis/shards: control_update
--#include admission/reservations: reservations_of, take_reservations
--#include admission/termination: terminate

-- Returns false if the reservations have lapsed and others have filled a limit since. On a cluster
-- the lease has been renewed before that is known, so the session is ended from here.
local keep_reservations = control_update('keep_reservations', function(id, session, for_ms)
  local is_kept = take_reservations(id, session, for_ms)
  if is_cluster and not is_kept then terminate(id, 'at_capacity') end
  return is_kept
end)

-- Given `session`, the worker also extends reservations that are still live, so that a held session,
-- which has no gateway, goes on counting towards the limits.
local keep_slot = control_update('keep_slot', function(worker_id, id, session, for_ms)
  renew_member(worker_slots_key(worker_id), id, now_ms + for_ms)
  if session and is_unexpired(fleet_reservations_key(), id) then
    for _, reservation in ipairs(reservations_of(session)) do renew_member(reservation.key, id, now_ms + for_ms) end
  end
  return true
end)
