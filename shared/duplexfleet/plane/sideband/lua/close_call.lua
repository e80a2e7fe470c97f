#!lua flags=allow-oom
-- Makes a call unreachable, and closes its end of any sideband that it has not left yet, such as one
-- that attached too late to be served.

--#include keys: call_key, sidebands_key
--#include redis/notifications: publish
--#include sideband/leaving: leave_sideband

local id, packed_error = unpack(ARGV, 2)

for _, sideband in ipairs(redis.call('ZRANGE', sidebands_key(id), 0, -1)) do
  leave_sideband(id, sideband, 'call', packed_error)
end
redis.call('DEL', call_key(id), sidebands_key(id))
publish()
