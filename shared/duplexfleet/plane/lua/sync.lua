-- Renew leases and record how far their holder has read. Each session is given as: id, fence,
-- read, what Redis has confirmed of its entries and its checkpoints, and the peer's fence.
-- Returns {peer's state, peer wrote, peer read, peer's fence, dismissal} for each, or {} where Redis
-- no longer agrees with the holder, which has to assert its lease again.

local side, process, lease_until = ARGV[2], ARGV[3], now + ARGV[4]
local peer = PEER[side]
-- A place outlasts its lease. Else, after a stall, a newcomer could be first to ask for it.
local place_until = lease_until + ARGV[4]

local function trim(id, session, read)
  -- Whoever takes over from the peer needs what it wrote after its checkpoint.
  local done = math.min(read, tonumber(session[peer .. '_saved']) or read)
  redis.call('XTRIM', STREAM_KEY[peer](id), 'MINID', math.max(done - HISTORY_ENTRIES + 1, 0))
end

local function sync(id, fence, read, wrote, generation, peer_fence)
  local session = read_session(id)
  local function number(field) return tonumber(session[field]) or 0 end
  local is_closed = session.worker_until == LEFT_FOR_GOOD
  local role = holds(session, side, process, fence) and side or 'heir'
  if not holds(session, role, process, fence) or not is_future(session[role .. '_until']) then
    return {}
  end
  if role == 'heir' then
    if is_closed or session.gateway_until == LEFT_FOR_GOOD then return {} end
  elseif number(side .. '_wrote') < wrote or number(side .. '_generation') < generation
    or number(peer .. '_fence') < peer_fence then
    return {}
  end

  if side == 'worker' then
    enter(worker_leases_key(process), id, place_until)
    if is_future(redis.call('ZSCORE', leases_key(), id)) then
      for _, place in ipairs(places_of(session)) do enter(place.key, id, place_until) end
    end
  elseif not is_closed and not take_places(id, session, place_until) then
    return {}
  end
  redis.call('HSET', session_key(id), role .. '_until', lease_until)
  if role == side and read > number(side .. '_read') then
    redis.call('HSET', session_key(id), side .. '_read', read)
    trim(id, session, read)
    notify(session[peer], READ, id, read)
  end
  if session.kept_until - now < KEEP_MS / 2 then keep(id, KEEP_MS) end

  local state = session[peer .. '_until'] == LEFT_FOR_GOOD and 'left'
    or is_present(session, peer) and 'present' or 'missing'
  return { state, number(peer .. '_wrote'), number(peer .. '_read'), number(peer .. '_fence'),
    session.dismissal or '' }
end

local states = {}
for i = 5, #ARGV, 6 do
  states[#states + 1] = sync(ARGV[i], ARGV[i + 1],
    tonumber(ARGV[i + 2]), tonumber(ARGV[i + 3]), tonumber(ARGV[i + 4]), tonumber(ARGV[i + 5]))
end
publish()
return states
