#!lua flags=allow-oom
-- Adds what sessions have used to their own totals and to their tenants'. A worker numbers its
-- reports, so one that is repeated counts once. Each row is JSON: [session, tenant, {name: count}],
-- and its session or its tenant may be empty.

--#include keys: last_usage_report_key, session_key, usage_key

local process, report_number = ARGV[2], tonumber(ARGV[3])
local REMEMBER_NUMBER_MS = 3600000

if (tonumber(redis.call('GET', last_usage_report_key(process))) or 0) >= report_number then return end
redis.call('SET', last_usage_report_key(process), report_number, 'PX', REMEMBER_NUMBER_MS)

for i = 4, #ARGV do
  local id, tenant, counts = unpack(cjson.decode(ARGV[i]))
  -- Adding to a session that has expired would create a hash that never expires.
  local session_exists = redis.call('EXISTS', session_key(id)) == 1
  for name, count in pairs(counts) do
    if session_exists then redis.call('HINCRBY', session_key(id), 'used_' .. name, count) end
    if tenant ~= '' then redis.call('HINCRBY', usage_key(tenant), name, count) end
  end
end
