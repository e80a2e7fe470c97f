-- Shared by every script: workers' slots, and the places that count towards limits.

local function enter(key, id, expiry)
  redis.call('ZADD', key, 'GT', expiry, id)
  redis.call('PEXPIRE', key, KEEP_MS)
end

-- Whether `id` is, or could be, among those that `limit` bounds. 0 is no limit.
local function has_room(key, id, limit)
  limit = tonumber(limit) or 0
  return limit == 0 or is_future(redis.call('ZSCORE', key, id)) or count_unexpired(key) < limit
end

-- A job counts towards no limit: it only borrows a slot.
local function places_of(session)
  if session.is_job then return {} end
  local places = { { key = leases_key(), limit = session.max_sessions, may_be_lifted = true } }
  if session.model then places[#places + 1] = { key = model_leases_key(session.model) } end
  if session.key then
    places[#places + 1] = { key = key_leases_key(session.key), limit = session.key_sessions }
  end
  return places
end

local function is_fleet_limit_lifted()
  return redis.call('HEXISTS', limits_key(), 'max_sessions') + redis.call('EXISTS', lifted_key()) > 0
end

-- Renew a session's places, or take them again. A limit set at run time stops only new sessions.
local function take_places(id, session, expiry)
  local places = places_of(session)
  for _, place in ipairs(places) do
    if not has_room(place.key, id, place.limit)
      and not (place.may_be_lifted and is_fleet_limit_lifted()) then
      return false
    end
  end
  for _, place in ipairs(places) do enter(place.key, id, expiry) end
  return true
end

local function free_slot(worker, id)
  if not worker then return end
  for _, key in ipairs({ worker_leases_key(worker), worker_offers_key(worker), worker_trials_key(worker) }) do
    redis.call('ZREM', key, id)
  end
end

-- Nil if it has expired.
local function read_worker(id)
  local kind, model, slots, lease_ms, accepting, aliases = unpack(redis.call('HMGET',
    worker_key(id), 'kind', 'model', 'slots', 'lease_ms', 'accepting', 'aliases'))
  if not kind then return nil end
  local names = { [kind] = true, [model] = true }
  for alias in (aliases or ''):gmatch('%S+') do names[alias] = true end
  return { id = id, kind = kind, model = model, names = names, slots = tonumber(slots),
    is_accepting = accepting == '1', lease_until = now + lease_ms }
end

-- The workers that accept sessions and suit, each with its count of `free` slots.
local function workers_that(suits)
  local workers = {}
  for _, id in ipairs(live_workers()) do
    local worker = read_worker(id)
    if worker and worker.is_accepting and suits(worker) then
      worker.free = math.max(worker.slots - count_unexpired(worker_leases_key(id)), 0)
      workers[#workers + 1] = worker
    end
  end
  return workers
end

-- Of those that have a free slot, and that `suits` if it is given.
local function least_loaded(workers, suits)
  local best
  for _, worker in ipairs(workers) do
    if worker.free > 0 and (not best or worker.free / worker.slots > best.free / best.slots)
      and (not suits or suits(worker)) then
      best = worker
    end
  end
  return best
end

local function offer(worker, id)
  enter(worker_leases_key(worker.id), id, worker.lease_until)
  enter(worker_offers_key(worker.id), id, worker.lease_until)
  notify(worker.id, OFFER, id, 0)
end

-- Dismiss jobs, the youngest first, until these workers will have `needed` free slots. Returns
-- whether they will.
local function make_way(workers, needed)
  local suitable, jobs = {}, {}
  for _, worker in ipairs(workers) do
    suitable[worker.id], needed = true, needed - worker.free
  end
  if needed <= 0 then return true end
  for _, id in ipairs(redis.call('ZRANGE', job_sessions_key(), now + 1, '+inf', 'BYSCORE')) do
    local job = read_session(id)
    if suitable[job.worker] and is_future(redis.call('ZSCORE', worker_leases_key(job.worker), id)) then
      local is_leaving = job.dismissal or job.closed_at
      job.id, job.rank = id, is_leaving and math.huge or tonumber(job.opened_at)
      jobs[#jobs + 1] = job
    end
  end
  table.sort(jobs, function(a, b) return a.rank > b.rank end)
  for i = 1, math.min(needed, #jobs) do dismiss(jobs[i].id, jobs[i], 'preempted') end
  return #jobs >= needed
end
