#!lua flags=allow-oom
-- Asks a call's gateway to end it. Returns whether this caller has such a call.

--#include keys: call_key
--#include redis/notifications: publish
--#include sideband/calls: gateway_of_call, wake_call

local id, tenant, is_operator = unpack(ARGV, 2)

local gateway = gateway_of_call(id, tenant, is_operator)
if not gateway then return 0 end
redis.call('HSET', call_key(id), 'hung_up', 1)
wake_call(gateway, id)
publish()
return 1
