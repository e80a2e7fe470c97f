-- Control's part in a move: finding the next worker, and keeping a slot there. choose_successor.lua
-- explains probation.

--#include keys: worker_key, worker_probations_key
--#include constants: CHANGED, PROBATION_LEVEL_FIELD, SUCCESSOR_FIELD
--#include redis/clock: is_future, now_ms
--#include redis/notifications: notify
--#include redis/shards: control_question, control_update, partition_update
--#include channel/peek: peek_session
--#include channel/session: end_lease, read_session
--#include admission/lines: count_ahead, join_line, leave_line, sweep_lines
--#include admission/preemption: preempt_jobs
--#include admission/workers: accepting_workers, can_serve, least_loaded, take_slot

local NO_PROBATION, SHARED_PROBATION, SOLO_PROBATION = 0, 1, 2
-- This covers the longest restore (MAX_RESTORE_S, 120 s) and the probation that follows it.
local MAX_PROBATION_MS = 150000
-- How long the session stays in line, and so keeps a slot from new callers: until its owner asks
-- again, which it does four times a second; or, for a draining worker that has made room, until it
-- has waited for a response to end (5 s) and for its adapter to pause (2 s).
local ASK_AGAIN_MS, PREPARE_MOVE_MS = 1000, 8000
-- A dead worker's sessions go on probation on the emptiest workers. On a cluster, one that must be
-- there alone therefore looks at this many of each group.
local WORKERS_FOR_SOLO_PROBATION = 128

-- A draining worker never chooses itself. A lost worker's listing may outlast its lease by a
-- heartbeat, so it is a candidate only if it has advertised since that lease lapsed.
local function is_candidate(worker, move)
  if worker.model ~= move.model or worker.id == move.asker or not can_serve(worker, move) then return false end
  if worker.id ~= move.last_worker then return true end
  local advertised_ago_ms = now_ms + worker.lease_ms - redis.call('PEXPIRETIME', worker_key(worker.id))
  return advertised_ago_ms <= move.lapsed_ago_ms
end

-- A worker that is running late offers fewer slots than it has, to keep new callers away. A call
-- that would otherwise be lost may have the rest, because a late answer is better than none.
local function count_recovery_slots(workers)
  for _, worker in ipairs(workers) do
    worker.slots = worker.recovery_slots
    worker.free_slots = math.max(worker.slots - worker.taken_slots, 0)
  end
end

-- Sessions on probation may share a worker, unless one of them has to be there alone. It is enough
-- to look at one of the worker's, since a session that is there alone is the only one.
local function allows_probation(worker, id, level)
  local other_id = redis.call('ZRANGE', worker_probations_key(worker.id), now_ms + 1, '+inf',
    'BYSCORE', 'LIMIT', 0, 1)[1]
  if level == NO_PROBATION or not other_id or other_id == id then return true end
  return level == SHARED_PROBATION and tonumber((peek_session(other_id) or {})[PROBATION_LEVEL_FIELD]) ~= SOLO_PROBATION
end

local enter_probation = control_update('enter_probation', function(worker_id, id, for_ms)
  redis.call('ZADD', worker_probations_key(worker_id), now_ms + (for_ms or MAX_PROBATION_MS), id)
  redis.call('PEXPIRE', worker_probations_key(worker_id), MAX_PROBATION_MS)
end)

local leave_probation = control_update('leave_probation', function(worker_id, id)
  redis.call('ZREM', worker_probations_key(worker_id), id)
end)

-- Lines are ordered by arrival in microseconds. A moving session joins with its opening time in
-- milliseconds, a far smaller number, so admission lets no new caller pass it. Among moving sessions,
-- whichever asks first gets a free slot. Returns how many older ones wait, each of which needs one.
local function join_front_of_line(id, move, for_ms)
  sweep_lines()
  join_line(id, move.model, move.opened_at, now_ms + for_ms)
  return count_ahead({ [move.model] = true }, move.opened_at)
end

-- On a cluster the appointment may never follow, so all of this lasts one lease until it does.
local function keep_slot_for_move(worker, id, move)
  leave_line(id, move.model)
  take_slot(worker.id, id, worker.lease_ms)
  leave_probation(worker.id, id)
  if move.probation_level ~= NO_PROBATION then enter_probation(worker.id, id, worker.lease_ms) end
end

-- Returns the `id` and `lease_ms` of the worker that now has a slot for the session, or the
-- `outcome`, a `SuccessorSearch`, with which none was appointed. choose_successor.lua makes `move`.
local reserve_successor = control_question('reserve_successor', function(id, move)
  local function is_allowed(worker) return allows_probation(worker, id, move.probation_level) end
  local function may_take_it(worker) return is_candidate(worker, move) end
  local per_group = move.probation_level == SOLO_PROBATION and WORKERS_FOR_SOLO_PROBATION or nil
  local workers, degraded = accepting_workers(move.model, may_take_it, per_group)
  local worker = least_loaded(workers, is_allowed)
  if not worker and not move.is_job and not least_loaded(workers) then
    local is_preempting = preempt_jobs(workers, join_front_of_line(id, move, ASK_AGAIN_MS) + 1, may_take_it)
    if (move.is_failover and not is_preempting) or move.is_stopping then
      count_recovery_slots(workers)
      -- A worker with a stage down is still better than the end of the call.
      worker = least_loaded(workers, is_allowed) or least_loaded(degraded, is_allowed)
    end
  end
  if not worker then return { outcome = least_loaded(workers) and 'waits_for_probation' or 'no_slot' } end
  if move.only_make_room then
    if not move.is_job then join_front_of_line(id, move, PREPARE_MOVE_MS) end
    return { outcome = 'has_room' }
  end
  keep_slot_for_move(worker, id, move)
  return { id = worker.id, lease_ms = worker.lease_ms }
end)

-- Ends the lease that a worker has on a session, as its owner or as its successor.
local end_worker_lease = partition_update('end_worker_lease', function(id, worker_id)
  local session = read_session(id)
  for _, role in ipairs({ 'worker', SUCCESSOR_FIELD }) do
    if session[role] == worker_id and is_future(session[role .. '_until']) then
      end_lease(id, role)
      notify(session.gateway, CHANGED, id, 0)
    end
  end
end)
