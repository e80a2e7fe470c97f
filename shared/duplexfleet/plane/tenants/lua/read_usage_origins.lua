-- Returns {a tenant's totals, the parts of them that were copied from other fleets}. This is a script
-- so that no copy into this fleet comes between the two.

--#include keys: copied_usage_key, usage_key

local tenant = ARGV[2]
return { redis.call('HGETALL', usage_key(tenant)), redis.call('HGETALL', copied_usage_key(tenant)) }
