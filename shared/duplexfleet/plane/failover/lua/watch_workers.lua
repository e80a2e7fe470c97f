#!lua flags=allow-oom
-- Makes `process` one of the few that watch for crashes, for `lease_ms`, if it is one already or a
-- place is free. It then returns {id, whether it is subscribed, the time until which it is listed}
-- for each listed worker, and otherwise nil.
--
-- A replica refuses it even when it would write nothing, because it is not marked `no-writes`. That
-- is how a gateway without sessions learns that its Redis is no longer the primary.

--#include keys: watchers_key, workers_key
--#include redis/clock: now_ms
--#include redis/expiring_sets: has_room, list_unexpired, remove_expired, renew_member
--#include redis/subscriptions: is_subscribed

local process, lease_ms, max_watchers = unpack(ARGV, 2)

-- A watcher that has died loses its place at once. One that is frozen loses it with its lease.
local function remove_lost_watchers()
  for _, watcher in ipairs(list_unexpired(watchers_key())) do
    if is_subscribed(watcher) == false then redis.call('ZREM', watchers_key(), watcher) end
  end
end

if not has_room(watchers_key(), process, max_watchers) then
  remove_lost_watchers()
  if not has_room(watchers_key(), process, max_watchers) then return nil end
end
remove_expired(watchers_key())
renew_member(watchers_key(), process, now_ms + lease_ms)

local listed, rows = redis.call('ZRANGE', workers_key(), now_ms + 1, '+inf', 'BYSCORE', 'WITHSCORES'), {}
for i = 1, #listed, 2 do
  rows[#rows + 1] = { listed[i], is_subscribed(listed[i]) and 1 or 0, listed[i + 1] }
end
return rows
