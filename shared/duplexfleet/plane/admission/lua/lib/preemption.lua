-- Ending jobs, to free their slots for callers.

--#include keys: job_sessions_key, worker_slots_key
--#include constants: TERMINATION_FIELD
--#include redis/expiring_sets: is_unexpired, list_unexpired
--#include channel/peek: peek_session
--#include admission/termination: terminate
--#include admission/workers: has_free_slots, read_member

-- Returns a function that tells by a worker's id whether it is one of `workers`, or else one of the
-- rest of their groups that passes the optional `filter`.
local function among_or_like(workers, filter)
  local is_listed, larger_groups = {}, {}
  for _, worker in ipairs(workers) do
    is_listed[worker.id] = true
    if worker.read_in_group then larger_groups[worker.group] = true end
  end
  return function(id)
    if is_listed[id] then return true end
    for group in pairs(larger_groups) do
      local worker = read_member(group, id)
      if worker then return not filter or filter(worker) end
    end
    return false
  end
end

-- Terminates jobs, the youngest first, until `workers` and the rest of their groups will have
-- `needed_slots` free slots between them. Returns whether they will.
local function preempt_jobs(workers, needed_slots, filter)
  local has_enough, lacking_slots = has_free_slots(workers, needed_slots)
  if has_enough then return true end
  local is_candidate, jobs = among_or_like(workers, filter), {}
  for id, job in pairs(peek_session(list_unexpired(job_sessions_key()))) do
    if job.worker and is_unexpired(worker_slots_key(job.worker), id) and is_candidate(job.worker) then
      -- A job that is ending already ranks first. A waiting caller asks many times, and each time
      -- would otherwise cost one more job its slot.
      local is_ending = job[TERMINATION_FIELD] or job.closed_at
      job.id, job.rank = id, is_ending and math.huge or tonumber(job.opened_at)
      jobs[#jobs + 1] = job
    end
  end
  table.sort(jobs, function(a, b) return a.rank > b.rank or (a.rank == b.rank and a.id > b.id) end)
  for i = 1, math.min(lacking_slots, #jobs) do terminate(jobs[i].id, 'preempted') end
  return #jobs >= lacking_slots
end
