-- A caller stops waiting.

local id, line, key = unpack(ARGV, 2)

leave_line(id, line)
if key ~= '' then redis.call('ZREM', key_leases_key(key), id) end
