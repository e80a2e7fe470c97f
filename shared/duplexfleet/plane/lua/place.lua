-- Name an heir: a worker that gets a slot now, and takes the session over once it is ready.
-- A gateway asks when the worker is lost, and the worker itself when it drains. With `is_dry` 1,
-- none is named. Returns a `Placing`.
--
-- A session whose worker died may have killed it. So it is on trial on the next one, and if that
-- dies too, on a third where no other is on trial. If that one dies, it is known to be the cause.

local side, process, id, fence, received, is_dry = unpack(ARGV, 2)
local SOLO_TRIAL, LONGEST_TRIAL_MS = 2, 150000
local ASKS_AGAIN_MS, REPLY_ENDS_MS = 1000, 8000 -- For as long, a slot is kept from newcomers.
local session = read_session(id)
local is_recovery = side == 'gateway'

if not holds(session, side, process, fence) then return 'unknown' end
if is_future(session.heir_until) then return 'under_way' end
if is_recovery and (is_future(session.worker_until) or session.worker_until == LEFT_FOR_GOOD) then
  return 'under_way'
end
local wrote, saved = tonumber(session.worker_wrote) or 0, tonumber(session.worker_saved) or NO_CHECKPOINT
if not session.model or wrote < tonumber(received) or (saved == NO_CHECKPOINT and wrote > 0) then
  return 'unknown'
end
local tries = tonumber(session.tries) or 0
local trial = is_recovery and tries + 1 or 0
if trial > SOLO_TRIAL then return 'guilty' end

local function can_judge(worker)
  local others = redis.call('ZRANGE', worker_trials_key(worker.id), now + 1, '+inf', 'BYSCORE', 'LIMIT', 0, 1)
  if trial == 0 or #others == 0 or others[1] == id then return true end
  return trial < SOLO_TRIAL and tonumber(redis.call('HGET', session_key(others[1]), 'trial')) ~= SOLO_TRIAL
end
local function serves(worker)
  return worker.model == session.model and (is_recovery or worker.id ~= process)
end

-- As microseconds, its opening in milliseconds is before the arrival of every newcomer.
local function wait_ahead_of_all(for_ms)
  local arrival_us = tonumber(session.opened_at) or 0
  sweep_lines()
  join_line(id, session.model, arrival_us, now + for_ms)
  return callers_before({ [session.model] = true }, arrival_us)
end

local workers = workers_that(serves)
local worker = least_loaded(workers, can_judge)
if not worker then
  if least_loaded(workers) then return 'under_way' end
  if not session.is_job then make_way(workers, wait_ahead_of_all(ASKS_AGAIN_MS) + 1) end
  publish()
  return 'no_slot'
end
if is_dry == '1' then
  if not session.is_job then wait_ahead_of_all(REPLY_ENDS_MS) end
  return 'placed'
end
leave_line(id, session.model)

if session.heir ~= session.worker then free_slot(session.heir, id) end
local heir_fence = math.max(tonumber(session.worker_fence) or 0, tonumber(session.heir_fence) or 0) + 1
redis.call('HSET', session_key(id), 'heir', worker.id, 'heir_fence', heir_fence,
  'heir_until', worker.lease_until, 'trial', trial, 'tries_before', tries)
if trial > 0 then
  redis.call('ZADD', worker_trials_key(worker.id), now + LONGEST_TRIAL_MS, id)
  redis.call('PEXPIRE', worker_trials_key(worker.id), LONGEST_TRIAL_MS)
end
offer(worker, id)
publish()
return 'placed'
