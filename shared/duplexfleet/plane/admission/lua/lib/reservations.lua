-- A session counts towards a limit by a reservation: an expiring member of that limit's set.

--#include keys: fleet_reservations_key, key_reservations_key, limit_lifted_key, limits_key
--#include keys: model_reservations_key
--#include redis/clock: now_ms
--#include redis/expiring_sets: has_room, renew_member
--#include redis/shards: control_question, control_update
--#include admission/lines: leave_line

-- All that the functions here read of a session, so that no more than this goes to another shard.
local function terms_of(session)
  return { is_job = session.is_job, max_sessions = session.max_sessions, model = session.model,
    key = session.key, key_sessions = session.key_sessions }
end

-- A session has one for the fleet, one for its model and one for its API key. A job has none,
-- because it only borrows a slot that no caller wants. `limit` is the limit at its admission.
local function reservations_of(session)
  if session.is_job then return {} end
  local reservations = { { key = fleet_reservations_key(), limit = session.max_sessions, is_fleet_limit = true } }
  if session.model then reservations[#reservations + 1] = { key = model_reservations_key(session.model) } end
  if session.key then
    reservations[#reservations + 1] = { key = key_reservations_key(session.key), limit = session.key_sessions }
  end
  return reservations
end

-- The fleet limit in a session's record is ignored in two cases. A run-time limit has replaced it,
-- and such a limit stops only new sessions. Or `lift_fleet_limit` ran: see reacquire.lua.
local function ignores_recorded_fleet_limit()
  return redis.call('HEXISTS', limits_key(), 'max_sessions') + redis.call('EXISTS', limit_lifted_key()) > 0
end

local lift_fleet_limit = control_update('lift_fleet_limit', function(for_ms)
  redis.call('SET', limit_lifted_key(), 1, 'PX', for_ms)
end)

-- Renews all of a session's reservations, or takes them again if they have lapsed. Returns false,
-- and takes none, if one has lapsed and its limit is full.
local function take_reservations(id, session, for_ms)
  local reservations = reservations_of(session)
  for _, reservation in ipairs(reservations) do
    if not has_room(reservation.key, id, reservation.limit)
      and not (reservation.is_fleet_limit and ignores_recorded_fleet_limit()) then
      return false
    end
  end
  for _, reservation in ipairs(reservations) do renew_member(reservation.key, id, now_ms + for_ms) end
  return true
end

local retake_reservations = control_question('retake_reservations', take_reservations)

-- For a session that has closed. It may have been waiting in line for a worker to move to.
local release_reservations = control_update('release_reservations', function(id, session)
  for _, reservation in ipairs(reservations_of(session)) do redis.call('ZREM', reservation.key, id) end
  if session.model then leave_line(id, session.model) end
end)
