#!lua flags=allow-oom
-- Takes back a lease that has lapsed, or that Redis has forgotten, unless it has passed to another
-- process. A gateway adds the session's record as the last arguments, since Redis may have lost it.
-- Returns a `Reacquisition`.

--#include keys: session_key
--#include constants: CHANGED, CHECKPOINT_WROTE_SUFFIX, CRASHES_FIELD, DONE_SUFFIX, STREAM_BASE_SUFFIX
--#include redis/clock: now_ms
--#include redis/expiring_sets: KEY_TTL_MS
--#include redis/notifications: notify, publish
--#include channel/expiry: expire_session_in
--#include channel/session: has_role, number_in, read_session, table_from
--#include channel/sides: CHECKPOINT_KEY, CLOSED_BY_SIDE, NO_CHECKPOINT, PEER, STREAM_KEY
--#include admission/reservations: lift_fleet_limit, retake_reservations, terms_of
--#include admission/workers: free_slot, retake_slot

local side, process, lease_ms, slots = unpack(ARGV, 2, 5)
-- These six are a `LeaseClaim`.
local id, fence, done_seq, stored_seq, stored_generation, peer_fence = unpack(ARGV, 6, 11)
local base_seq, base_generation = unpack(ARGV, 12, 13) -- Where the owner would start writing again.
local FIRST_RECORD_ARGUMENT = 14
local record = table_from(ARGV, FIRST_RECORD_ARGUMENT)
local peer, key, lease_until = PEER[side], session_key(id), now_ms + lease_ms
local session = read_session(id)
local is_still_owner = has_role(session, side, process, fence)

-- The higher fence wins. A side with our fence and no owner was cleared by `evict_outdated_peer`.
local function is_replaced()
  local stored_fence = number_in(session, side .. '_fence')
  local is_kept_for_us = stored_fence == tonumber(fence) and not session[side]
  return not (is_still_owner or stored_fence < tonumber(fence) or is_kept_for_us)
end

local function is_closed()
  return (is_still_owner and session[side .. '_until'] == CLOSED_BY_SIDE)
    or (side == 'worker' and session.gateway_until == CLOSED_BY_SIDE)
end

-- Returns false if other sessions have taken the slot, or filled a limit, in the meantime. While
-- control is away nobody is admitted, so the session goes on without an answer.
local function take_capacity()
  if side == 'worker' then return retake_slot(id, process, slots, lease_ms) ~= false end
  return session.worker_until == CLOSED_BY_SIDE or retake_reservations(id, terms_of(record), lease_ms) ~= false
end

-- A session whose record has no fleet limit may have been admitted under a higher run-time limit,
-- which Redis has lost. Such sessions could fill the lower limit in older sessions' records, and
-- those would then be refused as they return. So the fleet limit is lifted for returning sessions.
local function lift_fleet_limit_if_needed()
  if side == 'gateway' and not (record.max_sessions or record.is_job) then lift_fleet_limit(KEY_TTL_MS) end
end

-- Empties one side's stream and checkpoint, for its owner to write again.
local function reset_side(which, from_seq, from_generation)
  redis.call('DEL', STREAM_KEY[which](id), CHECKPOINT_KEY[which](id))
  redis.call('HSET', key, which .. STREAM_BASE_SUFFIX, from_seq, which .. '_wrote', from_seq,
    which .. '_generation', from_generation)
  local keeps_checkpoints = which == 'worker' or tonumber(record.hold_ms or session.hold_ms or 0) > 0
  if keeps_checkpoints then
    redis.call('HSET', key, which .. CHECKPOINT_WROTE_SUFFIX, NO_CHECKPOINT)
  else
    redis.call('HDEL', key, which .. CHECKPOINT_WROTE_SUFFIX)
  end
end

-- A former owner of the peer's side may have been frozen, woken after Redis lost its data, and
-- reacquired that side before its real owner did. We remember the peer's latest fence, so we remove
-- the former owner and keep the side for the process that has that fence.
local function evict_outdated_peer()
  if number_in(session, peer .. '_fence') >= tonumber(peer_fence) then return end
  if peer == 'worker' then free_slot(session.worker, id) end
  redis.call('HDEL', key, peer, peer .. '_until', peer .. DONE_SUFFIX)
  redis.call('HSET', key, peer .. '_fence', peer_fence)
  reset_side(peer, 0, 0)
end

local function become_owner()
  if side == 'worker' then
    if session.worker ~= process then free_slot(session.worker, id) end
    redis.call('HDEL', key, CRASHES_FIELD) -- The worker is alive, so the session did not crash it.
  end
  redis.call('HSET', key, side, process, side .. '_fence', fence, side .. '_until', lease_until,
    side .. DONE_SUFFIX, done_seq, unpack(ARGV, FIRST_RECORD_ARGUMENT))
  expire_session_in(id, KEY_TTL_MS)
  notify(session[peer], CHANGED, id, 0)
end

if is_replaced() then return 'replaced' end
if is_closed() or not take_capacity() then return 'lost' end
lift_fleet_limit_if_needed()
evict_outdated_peer()
local has_all_writes = is_still_owner and number_in(session, side .. '_wrote') >= tonumber(stored_seq)
  and number_in(session, side .. '_generation') >= tonumber(stored_generation)
if not has_all_writes then reset_side(side, base_seq, base_generation) end
become_owner()
publish()
return has_all_writes and 'kept' or 'rewrite'
