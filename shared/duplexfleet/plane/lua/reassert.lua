-- Take back a lease that has lapsed or that Redis has forgotten, unless it has passed to another.
-- `wrote` and `generation` are what Redis had confirmed; the bases are what its holder would write
-- again from. The remaining arguments are the session's record, which a gateway knows.
-- Returns 'kept', 'rewrite', 'replaced' or 'lost'.

local side, process, id, fence, lease_ms, slots, read, wrote, generation, peer_fence,
  base, base_generation = unpack(ARGV, 2, 13)
local peer, key, lease_until = PEER[side], session_key(id), now + lease_ms
local session = read_session(id)
local function number(field) return tonumber(session[field]) or 0 end

local is_ours = holds(session, side, process, fence)
local known_fence, is_vacant = number(side .. '_fence'), not session[side]
if not (is_ours or known_fence < tonumber(fence) or known_fence == tonumber(fence) and is_vacant) then
  return 'replaced'
end
if is_ours and session[side .. '_until'] == LEFT_FOR_GOOD then return 'lost' end
if side == 'worker' and session.gateway_until == LEFT_FOR_GOOD then return 'lost' end

local record = {}
for i = 14, #ARGV, 2 do record[ARGV[i]] = ARGV[i + 1] end
if side == 'worker' then
  if not has_room(worker_leases_key(process), id, slots) then return 'lost' end
  enter(worker_leases_key(process), id, lease_until)
elseif session.worker_until ~= LEFT_FOR_GOOD and not take_places(id, record, lease_until) then
  return 'lost'
end

-- It may have come in under a higher limit, which Redis has lost. Older sessions must not pay for it.
if side == 'gateway' and not (record.max_sessions or record.is_job) then
  redis.call('SET', lifted_key(), 1, 'PX', KEEP_MS)
end

local function wipe(whose, from, from_generation)
  redis.call('DEL', STREAM_KEY[whose](id), CHECKPOINT_KEY[whose](id))
  redis.call('HSET', key, whose .. '_base', from, whose .. '_wrote', from,
    whose .. '_generation', from_generation)
  if whose == 'worker' or tonumber(record.hold_ms or session.hold_ms or 0) > 0 then
    redis.call('HSET', key, whose .. '_saved', NO_CHECKPOINT)
  else
    redis.call('HDEL', key, whose .. '_saved')
  end
end

-- An old holder of the other side, woken in an empty Redis, may have come first. We know better.
if number(peer .. '_fence') < tonumber(peer_fence) then
  if peer == 'worker' then free_slot(session.worker, id) end
  redis.call('HDEL', key, peer, peer .. '_until', peer .. '_read')
  redis.call('HSET', key, peer .. '_fence', peer_fence)
  wipe(peer, 0, 0)
end

local is_whole = is_ours and number(side .. '_wrote') >= tonumber(wrote)
  and number(side .. '_generation') >= tonumber(generation)
if not is_whole then wipe(side, base, base_generation) end
if side == 'worker' then
  if session.worker ~= process then free_slot(session.worker, id) end
  redis.call('HDEL', key, 'tries') -- It has killed nobody.
end
redis.call('HSET', key, side, process, side .. '_fence', fence, side .. '_until', lease_until,
  side .. '_read', read, unpack(ARGV, 14))
if record.name then redis.call('SET', name_key_of(record.tenant, record.name), id, 'NX') end
keep(id, KEEP_MS)
notify(session[peer], CHANGED, id, 0)
publish()
return is_whole and 'kept' or 'rewrite'
