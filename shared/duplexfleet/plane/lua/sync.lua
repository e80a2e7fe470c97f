-- Renew one side's leases and record how far it has read, given as (session, fence, read).
-- Returns {peer is present, peer wrote, peer read} for each, or {} where the lease is gone.
-- A lapsed lease is never revived: its capacity may already belong to someone else.

local side, lease_until = ARGV[2], now + ARGV[3]
local peer = PEER[side]

local function sync(id, fence, read)
  local key = session_key(id)
  local own_fence, own_until, own_read, own_process,
    peer_process, peer_until, peer_wrote, peer_read, kept_until = unpack(redis.call('HMGET', key,
      side .. '_fence', side .. '_until', side .. '_read', side,
      peer, peer .. '_until', peer .. '_wrote', peer .. '_read', 'kept_until'))
  if own_fence ~= fence or not is_future(own_until) then return {} end

  redis.call('HSET', key, side .. '_until', lease_until)
  if side == 'worker' then
    redis.call('ZADD', worker_leases_key(own_process), lease_until, id)
    redis.call('ZADD', leases_key(), 'XX', lease_until, id)
  end
  if read > tonumber(own_read) then
    redis.call('HSET', key, side .. '_read', read)
    redis.call('XTRIM', STREAM_KEY[peer](id), 'MINID', math.max(read - HISTORY_ENTRIES + 1, 0))
    notify(peer_process, READ, id, read, '')
  end
  if kept_until - now < KEEP_MS / 2 then keep(id) end
  return { is_future(peer_until) and 1 or 0, tonumber(peer_wrote), tonumber(peer_read) }
end

local states = {}
for i = 4, #ARGV, 3 do
  states[#states + 1] = sync(ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2]))
end
publish()
return states
