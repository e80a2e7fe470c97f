-- One side leaves a session. The fleet's count drops at once; the slot stays taken until the
-- worker leaves too, which it does when the model has stopped working on the session.

local side, id, fence = unpack(ARGV, 2)
local own_fence, own_process, wrote, peer_process = unpack(
  redis.call('HMGET', session_key(id), side .. '_fence', side, side .. '_wrote', PEER[side]))
if own_fence ~= fence then return end

redis.call('HSET', session_key(id), side .. '_until', 0)
redis.call('ZREM', leases_key(), id)
if side == 'worker' then redis.call('ZREM', worker_leases_key(own_process), id) end
keep(id)
notify(peer_process, LEFT, id, tonumber(wrote), '')
publish()
