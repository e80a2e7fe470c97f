-- The registry of workers, and their slots.

--#include keys: kinds_key, worker_key, worker_offers_key, worker_probations_key, worker_slots_key
--#include keys: workers_key
--#include constants: OFFER
--#include redis/clock: now_ms
--#include redis/expiring_sets: count_unexpired, has_room, list_unexpired, renew_member
--#include redis/notifications: notify
--#include redis/shards: control_question, control_update

-- Returns nil if the worker's entry has expired. `names` is the set of names that it answers to.
local function read_worker(id)
  local kind, model, slots, lease_ms, accepting, aliases, recovery_slots, degraded = unpack(redis.call('HMGET',
    worker_key(id), 'kind', 'model', 'slots', 'lease_ms', 'accepting', 'aliases', 'recovery_slots', 'degraded'))
  if not kind then return nil end
  local names = { [kind] = true, [model] = true }
  for alias in (aliases or ''):gmatch('%S+') do names[alias] = true end
  return { id = id, kind = kind, model = model, names = names, slots = tonumber(slots),
    recovery_slots = math.max(slots, recovery_slots or 0), is_accepting = accepting == '1',
    is_degraded = degraded == '1', lease_ms = tonumber(lease_ms) }
end

-- The workers that accept sessions and pass `filter`, each with its `taken_slots` and `free_slots`.
-- A degraded worker, whose model has a stage that is down, is among them only if all are degraded.
-- Its other stages may be all that a session needs, as for transcription without a language model.
-- The second result is the degraded workers in any case.
local function accepting_workers(filter)
  local healthy, degraded = {}, {}
  for _, id in ipairs(list_unexpired(workers_key())) do
    local worker = read_worker(id)
    if worker and worker.is_accepting and filter(worker) then
      worker.taken_slots = count_unexpired(worker_slots_key(id))
      worker.free_slots = math.max(worker.slots - worker.taken_slots, 0)
      table.insert(worker.is_degraded and degraded or healthy, worker)
    end
  end
  return #healthy > 0 and healthy or degraded, degraded
end

local function can_serve(worker, session)
  return not session.required_alias or worker.names[session.required_alias]
end

-- Among the workers that have a free slot and pass the optional `filter`, the one with the largest
-- share of its slots free. Returns nil if there is none.
local function least_loaded(workers, filter)
  local best
  for _, worker in ipairs(workers) do
    if worker.free_slots > 0 and (not best or worker.free_slots / worker.slots > best.free_slots / best.slots)
      and (not filter or filter(worker)) then
      best = worker
    end
  end
  return best
end

local function take_slot(worker_id, id, for_ms) renew_member(worker_slots_key(worker_id), id, now_ms + for_ms) end

-- For a worker whose lease has lapsed. Returns false if other sessions have filled its `slots`.
local retake_slot = control_question('retake_slot', function(id, worker_id, slots, for_ms)
  if not has_room(worker_slots_key(worker_id), id, slots) then return false end
  take_slot(worker_id, id, for_ms)
  return true
end)

-- Tells a worker of a session that has one of its slots, and whose hash names it. The worker then
-- fetches the offer by advertise.lua.
local offer_session = control_update('offer_session', function(worker_id, id, lease_ms)
  take_slot(worker_id, id, lease_ms)
  renew_member(worker_offers_key(worker_id), id, now_ms + lease_ms)
  notify(worker_id, OFFER, id, 0)
end)

local free_slot = control_update('free_slot', function(worker_id, id)
  if not worker_id then return end
  redis.call('ZREM', worker_slots_key(worker_id), id)
  redis.call('ZREM', worker_offers_key(worker_id), id)
  redis.call('ZREM', worker_probations_key(worker_id), id)
end)

-- The kind of model that a name stands for, or nil. `built_in_kinds` is a table of the
-- names that are known even before any worker has been seen.
local function kind_of(name, built_in_kinds)
  return redis.call('HGET', kinds_key(), name) or built_in_kinds[name]
end
