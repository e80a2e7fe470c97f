-- Ending a session from outside: an operator's kick, or a job's preemption.

--#include keys: job_sessions_key, session_key, worker_slots_key
--#include constants: CHANGED, TERMINATION_FIELD
--#include redis/expiring_sets: is_unexpired, list_unexpired
--#include redis/notifications: notify
--#include redis/shards: partition_update
--#include channel/peek: peek_session
--#include channel/session: read_session

-- Asks both sides to end the session with this error code. They learn of it at their next sync.
local terminate = partition_update('terminate', function(id, error_code)
  local session = read_session(id)
  if not next(session) or session.closed_at then return end
  if redis.call('HSETNX', session_key(id), TERMINATION_FIELD, error_code) == 1 then
    notify(session.gateway, CHANGED, id, 0)
    notify(session.worker, CHANGED, id, 0)
  end
end)

-- Terminates jobs, the youngest first, until `workers` will have `needed_slots` free slots between
-- them. Returns whether they will.
local function preempt_jobs(workers, needed_slots)
  local is_candidate, jobs = {}, {}
  for _, worker in ipairs(workers) do
    is_candidate[worker.id], needed_slots = true, needed_slots - worker.free_slots
  end
  if needed_slots <= 0 then return true end
  for id, job in pairs(peek_session(list_unexpired(job_sessions_key()))) do
    if is_candidate[job.worker] and is_unexpired(worker_slots_key(job.worker), id) then
      -- A job that is ending already ranks first. A waiting caller asks many times, and each time
      -- would otherwise cost one more job its slot.
      local is_ending = job[TERMINATION_FIELD] or job.closed_at
      job.id, job.rank = id, is_ending and math.huge or tonumber(job.opened_at)
      jobs[#jobs + 1] = job
    end
  end
  table.sort(jobs, function(a, b) return a.rank > b.rank or (a.rank == b.rank and a.id > b.id) end)
  for i = 1, math.min(needed_slots, #jobs) do terminate(jobs[i].id, 'preempted') end
  return #jobs >= needed_slots
end
