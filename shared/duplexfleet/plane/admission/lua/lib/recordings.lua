-- The limit on how many sessions have a recording.

--#include keys: archiver_key, exported_key, recording_key, recordings_key, session_key
--#include redis/clock: now_ms
--#include redis/expiring_sets: list_unexpired
--#include redis/shards: partition_update
--#include channel/expiry: expire_session_in
--#include channel/peek: peek_session
--#include channel/session: is_present, number_in, read_session

local RECORDINGS_PER_LOOK = 32

local delete_recording = partition_update('delete_recording', function(id)
  local session = read_session(id)
  if not next(session) then return end
  redis.call('DEL', recording_key(id))
  redis.call('HDEL', session_key(id), 'recording_ms', 'recording_bytes', 'recorded_bytes')
  expire_session_in(id, math.max(number_in(session, 'kept_until') - now_ms, 0))
end)

local function first_closed(ids)
  for first = 1, #ids, RECORDINGS_PER_LOOK do
    local some = { unpack(ids, first, math.min(first + RECORDINGS_PER_LOOK - 1, #ids)) }
    local sessions = peek_session(some)
    for _, id in ipairs(some) do
      local session = sessions[id]
      if session and next(session) and not is_present(session, 'gateway') and not is_present(session, 'worker') then
        return id
      end
    end
  end
end

-- At the limit, the oldest recording of a closed session is deleted. While a job runner archives
-- recordings to a folder, only one that it has written may go. Returns whether there is room.
local function make_room_to_record(max_recordings)
  local recorded, may_go = list_unexpired(recordings_key()), {}
  if #recorded < max_recordings then return true end
  local is_archiving = redis.call('EXISTS', archiver_key()) == 1
  for _, id in ipairs(recorded) do
    if not is_archiving or redis.call('GET', exported_key(id)) == 'written' then may_go[#may_go + 1] = id end
  end
  local old_id = first_closed(may_go)
  if old_id then
    redis.call('ZREM', recordings_key(), old_id)
    delete_recording(old_id)
  elseif is_archiving then
    redis.call('INCR', archiver_key()) -- The runner reports this count.
  end
  return old_id ~= nil
end
