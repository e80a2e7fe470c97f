#!lua flags=allow-oom
-- Takes a tenant's usage in other fleets, as pairs of ORIGIN:NAME and a total. Only the growth of
-- each since the last copy is added. Returns 1 if any had grown, and otherwise 0.

--#include keys: copied_usage_key, usage_key

local tenant, has_grown = ARGV[2], 0
for i = 3, #ARGV, 2 do
  local field, total = ARGV[i], ARGV[i + 1]
  local growth = total - (redis.call('HGET', copied_usage_key(tenant), field) or 0)
  if growth > 0 then
    redis.call('HINCRBY', usage_key(tenant), field:match(':(.*)'), string.format('%.0f', growth))
    redis.call('HSET', copied_usage_key(tenant), field, total)
    has_grown = 1
  end
end
return has_grown
