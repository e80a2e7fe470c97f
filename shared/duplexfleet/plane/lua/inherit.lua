-- What a side's next holder needs to find its checkpoint. From here on, an heir's try counts.
-- Returns {generation, cursor, saved, wrote, peer read, peer wrote, the checkpoint's fields}.

local side, process, id, fence = unpack(ARGV, 2)
local session = read_session(id)
local function number(field) return tonumber(session[field]) or 0 end

if holds(session, 'heir', process, fence) and is_future(session.heir_until) then
  redis.call('HSET', session_key(id), 'tries', math.max(number('trial'), number('tries')))
elseif not holds(session, side, process, fence) then
  return {}
end
local peer = PEER[side]
local peer_read = session[peer .. '_until'] == LEFT_FOR_GOOD and side .. '_wrote' or peer .. '_read'
return { number(side .. '_generation'), number(side .. '_cursor'), number(side .. '_saved'),
  number(side .. '_wrote'), number(peer_read), number(peer .. '_wrote'),
  redis.call('HKEYS', CHECKPOINT_KEY[side](id)) }
