#!lua flags=allow-oom
-- Chooses a session's next worker, the successor. It gets a slot now, and takes the session over
-- once it has restored the checkpoint. A gateway asks when the worker's lease has ended, and a worker
-- asks for itself when it drains. `gateway_received_seq` is the last output entry that the gateway
-- has. With `only_make_room` 1 nobody is appointed, but the session keeps a slot from new callers,
-- and preempts a job if none is free. `is_stopping` is 1 if the worker cannot serve it any longer.
-- Returns a `SuccessorSearch`.
--
-- A session whose worker died may have crashed it, so it runs on probation on the next worker. If
-- that worker dies too, the session goes on probation alone, to a worker that has no other session
-- on probation. If that third worker dies, this session is taken to be the cause.
--
-- A worker that crashes cannot report it. So locate_checkpoint.lua raises the session's count of
-- crashes just before a successor loads it, and the count is taken back if no crash comes: by
-- end_probation.lua, by leave.lua if the successor withdraws, and by reacquire.lua if it only froze.
-- This script takes it back too, if the worker is frozen still.

--#include keys: session_key
--#include constants: CHECKPOINT_READ_SUFFIX, READ_BEFORE_MOVE_FIELD
--#include constants: CHECKPOINT_WROTE_SUFFIX, CRASHES_BEFORE_MOVE_FIELD, CRASHES_FIELD, PROBATION_LEVEL_FIELD
--#include constants: SUCCESSOR_FENCE_FIELD, SUCCESSOR_FIELD, SUCCESSOR_SINCE_FIELD, SUCCESSOR_UNTIL_FIELD
--#include redis/clock: is_future, now_ms
--#include redis/notifications: publish
--#include redis/subscriptions: is_subscribed
--#include channel/session: has_left, has_role, number_in, read_session
--#include channel/sides: CLOSED_BY_SIDE, NO_CHECKPOINT
--#include admission/workers: free_slot, offer_session
--#include failover/successors: NO_PROBATION, SOLO_PROBATION, enter_probation, reserve_successor

local side, process, id, fence, gateway_received_seq, only_make_room, is_stopping = unpack(ARGV, 2)
-- A session can also freeze its workers with input that they did get past, as by a response that never
-- lets go of the interpreter. So only this many stalls in one probation are overlooked.
local MAX_OVERLOOKED_STALLS = 3

local session = read_session(id)
local is_failover = side == 'gateway'
local read_seq = number_in(session, 'worker' .. CHECKPOINT_READ_SUFFIX)

-- A worker that is silent but still subscribed has stalled, and has not died. The session is blamed
-- for that only if it has input that the worker never got past, since such input may be what blocks
-- each worker in turn. A worker whose step is stuck gives its leases up, and so counts as dead.
local function has_only_stalled()
  local is_past_its_input = read_seq > number_in(session, READ_BEFORE_MOVE_FIELD)
    or read_seq >= number_in(session, 'gateway_wrote')
  return is_past_its_input and session.worker and not session[SUCCESSOR_FIELD]
    and not has_left(session, 'worker') and is_subscribed(session.worker)
end

local crashes = number_in(session, CRASHES_FIELD)
local stalls = number_in(session, 'stalls')
if is_failover and crashes > 0 and stalls < MAX_OVERLOOKED_STALLS and has_only_stalled() then
  stalls = stalls + 1
  crashes = math.min(crashes, number_in(session, CRASHES_BEFORE_MOVE_FIELD))
end
local probation_level = is_failover and crashes + 1 or NO_PROBATION

-- A worker that has closed the session counts too: the gateway is about to learn of that.
local function has_worker_or_successor()
  return is_future(session[SUCCESSOR_UNTIL_FIELD])
    or (is_failover and (is_future(session.worker_until) or session.worker_until == CLOSED_BY_SIDE))
end

-- If Redis has less output than the gateway has received, a successor would repeat some of it.
local function has_lost_state()
  local wrote_seq = number_in(session, 'worker_wrote')
  local has_checkpoint = (tonumber(session['worker' .. CHECKPOINT_WROTE_SUFFIX]) or NO_CHECKPOINT) ~= NO_CHECKPOINT
  return not session.model or wrote_seq < tonumber(gateway_received_seq) or (wrote_seq > 0 and not has_checkpoint)
end

local function appoint(worker)
  -- An earlier successor that never took over loses its slot, unless it needs it in another role.
  local earlier = session[SUCCESSOR_FIELD]
  if earlier ~= session.worker and earlier ~= worker.id then free_slot(earlier, id) end
  local next_fence = math.max(number_in(session, 'worker_fence'), number_in(session, SUCCESSOR_FENCE_FIELD)) + 1
  redis.call('HSET', session_key(id), SUCCESSOR_FIELD, worker.id, SUCCESSOR_FENCE_FIELD, next_fence,
    SUCCESSOR_SINCE_FIELD, now_ms, SUCCESSOR_UNTIL_FIELD, now_ms + worker.lease_ms,
    PROBATION_LEVEL_FIELD, probation_level, CRASHES_BEFORE_MOVE_FIELD, crashes, READ_BEFORE_MOVE_FIELD, read_seq,
    'stalls', stalls)
  if probation_level ~= NO_PROBATION then enter_probation(worker.id, id) end
  offer_session(worker.id, id, worker.lease_ms)
end

local function choose_successor()
  if not has_role(session, side, process, fence) then return 'state_lost' end
  if has_worker_or_successor() then return 'not_needed' end
  if has_lost_state() then return 'state_lost' end
  if probation_level > SOLO_PROBATION then return 'crash_loop' end

  -- On a cluster the checks above run again once this has been answered. If one fails then, the
  -- slot that was kept lapses.
  local worker = reserve_successor(id, {
    model = session.model, required_alias = session.required_alias, is_job = session.is_job,
    opened_at = number_in(session, 'opened_at'), last_worker = session.worker,
    lapsed_ago_ms = now_ms - number_in(session, 'worker_until'), asker = process, probation_level = probation_level,
    is_failover = is_failover, is_stopping = is_stopping == '1', only_make_room = only_make_room == '1',
  })
  if not worker then return 'no_slot' end -- Control is away. That wait needs the same bound.
  if worker.outcome then return worker.outcome end
  appoint(worker)
  return 'appointed'
end

local outcome = choose_successor()
publish()
return outcome
