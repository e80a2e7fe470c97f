-- The registry of workers, and their slots.

--#include keys: kinds_key, worker_key, worker_offers_key, worker_probations_key, worker_slots_key
--#include keys: workers_key
--#include constants: OFFER
--#include redis/clock: now_ms
--#include redis/expiring_sets: count_unexpired, has_room, is_unexpired, list_unexpired, renew_member
--#include redis/notifications: notify
--#include redis/pubsub: is_cluster
--#include redis/shards: control_question, control_update
--#include admission/groups: emptiest_of, free_slots_after, groups_named, update_rank

-- The emptiest would do if its score were always right, and if a move could go to any worker.
local WORKERS_PER_GROUP = 8

-- Returns nil if the worker's entry has expired. `names` is the set of names that it answers to.
local function read_worker(id)
  local kind, model, slots, lease_ms, accepting, aliases, recovery_slots, degraded, group = unpack(redis.call('HMGET',
    worker_key(id), 'kind', 'model', 'slots', 'lease_ms', 'accepting', 'aliases', 'recovery_slots', 'degraded',
    'group'))
  if not kind then return nil end
  local names = { [kind] = true, [model] = true }
  for alias in (aliases or ''):gmatch('%S+') do names[alias] = true end
  return { id = id, kind = kind, model = model, names = names, slots = tonumber(slots),
    recovery_slots = math.max(slots, recovery_slots or 0), is_accepting = accepting == '1',
    is_degraded = degraded == '1', lease_ms = tonumber(lease_ms), group = group }
end

-- Returns nil unless the worker is live, accepts sessions and is in this group.
local function read_member(group, id)
  local worker = is_unexpired(workers_key(), id) and read_worker(id)
  return worker and worker.is_accepting and worker.group == group and worker or nil
end

-- Without a cluster, every live worker. On a cluster, the emptiest of each group with this name.
-- Those have `read_in_group`, if their group may have more.
local function workers_to_consider(name, per_group)
  local workers = {}
  for _, id in ipairs(is_cluster and {} or list_unexpired(workers_key())) do workers[#workers + 1] = read_worker(id) end
  for _, group in ipairs(is_cluster and groups_named(name) or {}) do
    local emptiest = emptiest_of(group, per_group, function(id) return read_member(group, id) end)
    for _, worker in ipairs(emptiest) do
      worker.read_in_group = #emptiest == per_group and per_group
      workers[#workers + 1] = worker
    end
  end
  return workers
end

-- The workers that accept sessions, answer to `name` and pass `filter`, each with its `taken_slots`
-- and `free_slots`. On a cluster they are only the emptiest `per_group` of each group: see groups.lua.
--
-- A degraded worker, whose model has a stage that is down, is among them only if all are degraded.
-- Its other stages may be all that a session needs, as for transcription without a language model.
-- The second result is the degraded workers in any case.
local function accepting_workers(name, filter, per_group)
  local healthy, degraded = {}, {}
  for _, worker in ipairs(workers_to_consider(name, per_group or WORKERS_PER_GROUP)) do
    if worker.is_accepting and worker.names[name] and filter(worker) then
      worker.taken_slots = count_unexpired(worker_slots_key(worker.id))
      worker.free_slots = math.max(worker.slots - worker.taken_slots, 0)
      table.insert(worker.is_degraded and degraded or healthy, worker)
    end
  end
  return #healthy > 0 and healthy or degraded, degraded
end

-- Whether these accepting workers, with the rest of their groups, have `needed` free slots. The
-- second result is how many they lack.
local function has_free_slots(workers, needed)
  for _, worker in ipairs(workers) do needed = needed - worker.free_slots end
  local is_counted = {}
  for _, worker in ipairs(workers) do
    if needed > 0 and worker.read_in_group and not is_counted[worker.group] then
      is_counted[worker.group] = true
      needed = needed - free_slots_after(worker.group, worker.read_in_group, worker.slots, needed)
    end
  end
  return needed <= 0, needed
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

local function take_slot(worker_id, id, for_ms)
  renew_member(worker_slots_key(worker_id), id, now_ms + for_ms)
  update_rank(worker_id)
end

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
  if redis.call('ZREM', worker_slots_key(worker_id), id) == 1 then update_rank(worker_id) end
  redis.call('ZREM', worker_offers_key(worker_id), id)
  redis.call('ZREM', worker_probations_key(worker_id), id)
end)

-- The kind of model that a name stands for, or nil. `built_in_kinds` is a table of the
-- names that are known even before any worker has been seen.
local function kind_of(name, built_in_kinds)
  return redis.call('HGET', kinds_key(), name) or built_in_kinds[name]
end
