-- Add what sessions have used to their own totals and their tenants'. A process numbers its
-- reports, so one that is repeated counts once. Each row is JSON: [session, tenant, {name: count}].

local process, number = ARGV[2], tonumber(ARGV[3])
local REMEMBER_MS = 3600000

if (tonumber(redis.call('GET', meter_key(process))) or 0) >= number then return end
redis.call('SET', meter_key(process), number, 'PX', REMEMBER_MS)

for i = 4, #ARGV do
  local id, tenant, counts = unpack(cjson.decode(ARGV[i]))
  local is_kept = redis.call('EXISTS', session_key(id)) == 1
  for name, count in pairs(counts) do
    if is_kept then redis.call('HINCRBY', session_key(id), 'used_' .. name, count) end
    if tenant ~= '' then redis.call('HINCRBY', usage_key(tenant), name, count) end
  end
end
