-- On a cluster, the order in which workers are looked at, so that no admission reads them all.
--
-- Workers that differ only in their load are a group. Each group is a sorted set of its accepting
-- workers, scored by their taken slots. A caller who can use one worker of a group can use them all,
-- so it is enough to read the emptiest few of each, and a huge pool never hides a small one.
--
-- A score is only an order. It misses a slot that has lapsed until the worker next advertises, so
-- whoever takes a slot counts that worker's slots first. Without a cluster there are no groups,
-- because workers of the last release share such fleets and do not keep them.

--#include keys: group_key, groups_key, worker_key, worker_slots_key
--#include redis/expiring_sets: count_unexpired, list_unexpired
--#include redis/pubsub: is_cluster

local function groups_named(name)
  local groups = {}
  for _, group in ipairs(list_unexpired(groups_key())) do
    if (group .. ' '):find(' ' .. name .. ' ', 1, true) then groups[#groups + 1] = group end
  end
  return groups
end

-- For a worker one of whose slots has just been taken or freed. Only advertise.lua adds a worker.
local function update_rank(worker_id)
  local group = is_cluster and redis.call('HGET', worker_key(worker_id), 'group')
  if group then redis.call('ZADD', group_key(group), 'XX', count_unexpired(worker_slots_key(worker_id)), worker_id) end
end

-- Returns up to `count` of a group's workers, the emptiest first. `read_member` returns nil for one
-- that has died or left, which is then removed.
local function emptiest_of(group, count, read_member)
  local workers = {}
  repeat
    local wanted = count - #workers
    local ids = redis.call('ZRANGE', group_key(group), #workers, count - 1)
    for _, id in ipairs(ids) do
      local worker = read_member(id)
      if worker then workers[#workers + 1] = worker else redis.call('ZREM', group_key(group), id) end
    end
  until #ids < wanted or #workers == count
  return workers
end

-- The free slots of a group's workers after its first `skipped`, by their scores. It stops
-- counting at about `enough`.
local function free_slots_after(group, skipped, slots, enough)
  local free_slots = 0
  local scored = redis.call('ZRANGE', group_key(group), '-inf', '(' .. slots, 'BYSCORE',
    'LIMIT', skipped, enough, 'WITHSCORES')
  for i = 2, #scored, 2 do free_slots = free_slots + slots - scored[i] end
  return free_slots
end
