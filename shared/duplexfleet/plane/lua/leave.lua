-- One side leaves a session. The fleet's count drops at once; the slot stays taken until the
-- worker leaves too, which it does when the model has stopped working on the session.

local side, id, fence = unpack(ARGV, 2)
local peer = PEER[side]
local own_fence, own_process, wrote, peer_process, peer_until = unpack(redis.call('HMGET',
  session_key(id), side .. '_fence', side, side .. '_wrote', peer, peer .. '_until'))
if own_fence ~= fence then return end

redis.call('HSET', session_key(id), side .. '_until', 0)
redis.call('ZREM', leases_key(), id)
if side == 'worker' then redis.call('ZREM', worker_leases_key(own_process), id) end

-- A backlog that nobody will read goes now, or Redis's memory would not be bounded by the slots.
redis.call('XTRIM', STREAM_KEY[peer](id), 'MAXLEN', HISTORY_ENTRIES)
if not is_future(peer_until) then
  redis.call('XTRIM', STREAM_KEY[side](id), 'MAXLEN', HISTORY_ENTRIES)
end

keep(id)
notify(peer_process, LEFT, id, tonumber(wrote), '')
publish()
