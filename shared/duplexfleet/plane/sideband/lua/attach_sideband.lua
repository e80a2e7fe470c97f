#!lua flags=allow-oom
-- Gives a new sideband one of its call's `max_sidebands` places, and tells the call's gateway.
-- Returns an `Attachment`.

--#include keys: call_key, sideband_key, sidebands_key
--#include redis/clock: now_ms
--#include redis/expiring_sets: has_room, remove_expired, set_member_expiry
--#include redis/notifications: publish
--#include sideband/calls: gateway_of_call, wake_call

local id, tenant, is_operator, sideband, process, lease_ms, max_sidebands = unpack(ARGV, 2)

local gateway = gateway_of_call(id, tenant, is_operator)
if not gateway or redis.call('HEXISTS', call_key(id), 'hung_up') == 1 then return 'no_call' end
remove_expired(sidebands_key(id))
if not has_room(sidebands_key(id), sideband, max_sidebands) then return 'full' end

local lease_until = now_ms + lease_ms
set_member_expiry(sidebands_key(id), sideband, lease_until)
redis.call('HSET', sideband_key(sideband),
  'call', gateway, 'call_until', lease_until, 'socket', process, 'socket_until', lease_until)
redis.call('PEXPIREAT', sideband_key(sideband), lease_until)
wake_call(gateway, id)
publish()
return 'attached'
