-- An heir that has restored checkpoint `generation` becomes the session's worker, unless there is
-- a newer one by now. With `if_lost` 1, only if the worker is gone. Returns whether it did.

local process, id, fence, generation, if_lost = unpack(ARGV, 2)
local session = read_session(id)

if holds(session, 'worker', process, fence) then return 1 end
if not holds(session, 'heir', process, fence) or not is_future(session.heir_until)
  or session.worker_until == LEFT_FOR_GOOD
  or (tonumber(session.worker_generation) or 0) ~= tonumber(generation)
  or (if_lost == '1' and is_future(session.worker_until)) then
  return 0
end

if session.worker ~= process then free_slot(session.worker, id) end
take_side(id, session, 'worker', process, fence, session.heir_until)
redis.call('HDEL', session_key(id), 'heir', 'heir_until')
redis.call('HSETNX', session_key(id), 'worker_wrote', 0)
redis.call('HINCRBY', session_key(id), 'moves', 1)
publish()
return 1
