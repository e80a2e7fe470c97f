#!lua flags=allow-oom
-- A process leaves a session. With `closes` 1 it closes the session, and with 0 it only gives
-- the side up for another process to take. `error_code` is why the session ended, or empty.
--
-- A closed session stops counting towards the limits at once. Its slot stays taken until the worker
-- has left too, which the worker does when the model has stopped working on the session.

--#include keys: session_key, turns_key
--#include constants: CHANGED, CLOSED, CRASHES_BEFORE_MOVE_FIELD, CRASHES_FIELD, SUCCESSOR_FIELD
--#include constants: SUCCESSOR_UNTIL_FIELD, TERMINATION_FIELD
--#include redis/clock: is_future, now_ms
--#include redis/expiring_sets: KEY_TTL_MS
--#include redis/notifications: notify, publish
--#include redis/pubsub: is_cluster
--#include channel/expiry: expire_session_in
--#include channel/session: end_lease, has_role, is_present, read_session
--#include channel/sides: CHECKPOINT_KEY, CLOSED_BY_SIDE, HISTORY_ENTRIES, PEER, STREAM_KEY
--#include admission/reservations: release_reservations, terms_of
--#include admission/workers: free_slot

local side, process, id, fence, closes, retention_ms, error_code = unpack(ARGV, 2)
local peer, key = PEER[side], session_key(id)
local session = read_session(id)

-- A worker that returns after a freeze can be chosen as the successor of its own session. It then
-- has both roles and one slot, and giving up one role must not free the slot that the other needs.
local is_live_worker = session.worker == process and is_future(session.worker_until)
local is_live_successor = session[SUCCESSOR_FIELD] == process and is_future(session[SUCCESSOR_UNTIL_FIELD])

-- A successor that withdraws has not crashed, so its attempt is taken off the count of crashes.
local function withdraw_as_successor()
  redis.call('HSET', key, SUCCESSOR_UNTIL_FIELD, now_ms, CRASHES_FIELD, session[CRASHES_BEFORE_MOVE_FIELD])
  if not is_live_worker then free_slot(process, id) end
end

local function give_side_up()
  if is_future(session[side .. '_until']) then end_lease(id, side) end
  -- If its keys are damaged, both sides give a terminated session up, and neither closes it.
  if session[TERMINATION_FIELD] then release_reservations(id, terms_of(session)) end
  local is_closed = session[peer .. '_until'] == CLOSED_BY_SIDE
  expire_session_in(id, is_closed and math.max(session.hold_ms or 0, retention_ms) or KEY_TTL_MS)
  notify(session[peer], CHANGED, id, 0)
end

-- What only this side needed is deleted now, and not when the keys expire. Otherwise callers who
-- come and go quickly could leave any number of backlogs behind, however few the slots.
local function delete_backlog_of(which)
  redis.call('DEL', CHECKPOINT_KEY[which](id))
  -- A damaged stream must not fail the script: on a cluster, its slot would then not be freed.
  redis.pcall('XTRIM', STREAM_KEY[PEER[which]](id), 'MAXLEN', HISTORY_ENTRIES)
end

local function close_side()
  redis.call('HSET', key, side .. '_until', CLOSED_BY_SIDE)
  redis.call('HSETNX', key, 'closed_at', now_ms)
  if error_code ~= '' then redis.call('HSETNX', key, 'error', error_code) end
  release_reservations(id, terms_of(session))

  delete_backlog_of(side)
  local is_last = not is_present(session, peer)
  if is_last then
    delete_backlog_of(peer)
    -- A dead worker or successor will never run this script, so the last to leave frees its slot.
    if not is_future(session[SUCCESSOR_UNTIL_FIELD]) then
      free_slot(session.worker, id)
      free_slot(session[SUCCESSOR_FIELD], id)
    end
  end
  -- On a cluster the first leaver's update may reach control last, and must not cut the retention short.
  expire_session_in(id, is_last and retention_ms or KEY_TTL_MS, is_cluster and retention_ms)
  if side == 'gateway' then
    -- A worker of an older release will start the retention as it leaves, but not for the turns.
    redis.call('PEXPIRE', turns_key(id), math.max(retention_ms, session.recording_ms or 0))
  end
  notify(session[peer], CLOSED, id, tonumber(session[side .. '_wrote']))
end

if has_role(session, side, process, fence) then
  if side == 'worker' and not is_live_successor then free_slot(process, id) end
  if closes == '0' then give_side_up() else close_side() end
  publish()
elseif has_role(session, SUCCESSOR_FIELD, process, fence) then
  withdraw_as_successor()
elseif side == 'worker' and session.worker ~= process and not is_live_successor then
  -- The takeover has freed this slot. But on a cluster, this worker's last renewal may have come later.
  free_slot(process, id)
end
