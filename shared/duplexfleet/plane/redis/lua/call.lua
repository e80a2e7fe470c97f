#!lua flags=allow-oom
-- Makes the calls that a script on another shard has handed back: see lib/shards.lua. The arguments
-- are each call's name and its packed arguments. Returns each one's packed result.

--#include redis/notifications: publish
--#include channel/expiry: index_session
--#include channel/peek: peek_session
--#include admission/opening: peek_new_session, store_session
--#include admission/recordings: delete_recording
--#include admission/reservations: lift_fleet_limit, release_reservations, retake_reservations
--#include admission/renewal: keep_reservations, keep_slot
--#include admission/termination: terminate
--#include admission/workers: free_slot, offer_session, retake_slot
--#include failover/successors: end_worker_lease, enter_probation, leave_probation, reserve_successor

local FUNCTIONS = {
  delete_recording = delete_recording, end_worker_lease = end_worker_lease, free_slot = free_slot,
  index_session = index_session, keep_reservations = keep_reservations, keep_slot = keep_slot,
  leave_probation = leave_probation, lift_fleet_limit = lift_fleet_limit, offer_session = offer_session,
  peek_new_session = peek_new_session, peek_session = peek_session, release_reservations = release_reservations,
  reserve_successor = reserve_successor, retake_reservations = retake_reservations, retake_slot = retake_slot,
  enter_probation = enter_probation, store_session = store_session, terminate = terminate,
}

local results = {}
for i = 2, #ARGV, 2 do
  local result = FUNCTIONS[ARGV[i]:match('^[^:]*')](cmsgpack.unpack(ARGV[i + 1]))
  results[#results + 1] = cmsgpack.pack(result)
end
publish()
return results
