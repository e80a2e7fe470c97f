#!lua flags=allow-oom
-- Marks a session as a call that can be reached by its id. Returns whether it has been hung up, and
-- the ids of its sidebands.

--#include keys: call_key, sidebands_key
--#include redis/expiring_sets: KEY_TTL_MS, list_unexpired
--#include sideband/calls: CALL_VERSION

local id = ARGV[2]

redis.call('HSET', call_key(id), 'version', CALL_VERSION)
redis.call('PEXPIRE', call_key(id), KEY_TTL_MS)
return { redis.call('HEXISTS', call_key(id), 'hung_up'), list_unexpired(sidebands_key(id)) }
