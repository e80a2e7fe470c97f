#!lua flags=allow-oom
-- Takes all run-time limits of the fleet `origin`, as pairs of a name and a value. A limit that has
-- been set or taken away here, other than by a copy from that fleet, stays as it is.
-- Returns {limits that were changed, the names of those that still differ}.

--#include keys: copied_limits_key, limits_key

local origin = ARGV[2]
local wanted = {} -- As in Redis's own replies, `false` is a limit that is not set.
for _, name in ipairs(redis.call('HKEYS', copied_limits_key(origin))) do wanted[name] = false end
for i = 3, #ARGV, 2 do wanted[ARGV[i]] = ARGV[i + 1] end

local function store(key, name, value)
  if value then redis.call('HSET', key, name, value) else redis.call('HDEL', key, name) end
end

local changed, differing = 0, {}
for name, value in pairs(wanted) do
  local current = redis.call('HGET', limits_key(), name)
  if current == value or current == redis.call('HGET', copied_limits_key(origin), name) then
    store(limits_key(), name, value)
    store(copied_limits_key(origin), name, value)
    if current ~= value then changed = changed + 1 end
  else
    differing[#differing + 1] = name
  end
end
return { changed, differing }
