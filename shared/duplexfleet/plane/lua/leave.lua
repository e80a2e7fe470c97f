-- One side leaves a session. The fleet's count drops at once; the slot stays taken until the
-- worker leaves too, which it does when the model has stopped working on the session.
-- With `for_good` 0, the side is only given up, for another process to take. An heir gives up too.
-- `code` is the error with which the session ends, if any.

local side, process, id, fence, for_good, retention_ms, code = unpack(ARGV, 2)
local peer, key = PEER[side], session_key(id)
local session = read_session(id)

if not holds(session, side, process, fence) then
  if holds(session, 'heir', process, fence) then
    redis.call('HSET', key, 'heir_until', now, 'tries', session.tries_before)
    if session.worker ~= process or not is_future(session.worker_until) then free_slot(process, id) end
  end
  return
end

local is_own_heir = session.heir == process and is_future(session.heir_until)
if side == 'worker' and not is_own_heir then free_slot(process, id) end
if for_good == '0' then
  if is_future(session[side .. '_until']) then redis.call('HSET', key, side .. '_until', now) end
  local is_over = session[peer .. '_until'] == LEFT_FOR_GOOD
  keep(id, is_over and math.max(session.hold_ms or 0, retention_ms) or KEEP_MS)
  notify(session[peer], CHANGED, id, 0)
  publish()
  return
end

redis.call('HSET', key, side .. '_until', LEFT_FOR_GOOD)
redis.call('HSETNX', key, 'closed_at', now)
if code and code ~= '' then redis.call('HSETNX', key, 'error', code) end
for _, place in ipairs(places_of(session)) do redis.call('ZREM', place.key, id) end
if session.model then leave_line(id, session.model) end

-- A backlog that nobody will read goes now, or Redis's memory would not be bounded by the slots.
redis.call('DEL', CHECKPOINT_KEY[side](id))
redis.call('XTRIM', STREAM_KEY[peer](id), 'MAXLEN', HISTORY_ENTRIES)
local is_last = not is_present(session, peer)
if is_last then
  redis.call('DEL', CHECKPOINT_KEY[peer](id))
  redis.call('XTRIM', STREAM_KEY[side](id), 'MAXLEN', HISTORY_ENTRIES)
  if not is_future(session.heir_until) then -- Workers that have died cannot strike it off.
    free_slot(session.worker, id)
    free_slot(session.heir, id)
  end
end

keep(id, is_last and retention_ms or KEEP_MS)
notify(session[peer], LEFT, id, tonumber(session[side .. '_wrote']))
publish()
