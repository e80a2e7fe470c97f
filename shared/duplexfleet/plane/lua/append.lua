-- Write each session's entries and the next part of its checkpoint, and ring the peers.
-- A write is: session, fence, first sequence number, entries, generation, fields with their values,
-- and a commit, which is empty or: read, wrote, fields in all, and the fields to drop. Each list
-- follows its length. Returns the sessions whose writes were refused.

local side, process = ARGV[2], ARGV[3]
local peer = PEER[side]
local CARRY_BYTES = 32768 -- Larger entries would overflow a subscriber's buffer.
local RECORDING_OVERHEAD_BYTES = 32

local at = 3
local function next_word()
  at = at + 1
  return ARGV[at]
end
local function next_list()
  local list = {}
  for i = 1, tonumber(next_word()) do list[i] = next_word() end
  return list
end

local function save(id, generation, fields, commit, kept_until)
  local key = CHECKPOINT_KEY[side](id)
  for i = 1, #fields, 2 do redis.call('HSET', key, fields[i], fields[i + 1]) end
  if #fields > 0 then redis.call('PEXPIREAT', key, kept_until) end
  if #commit == 0 then return true end
  if redis.call('HLEN', key) ~= tonumber(commit[3]) then return false end
  for i = 4, #commit do redis.call('HDEL', key, commit[i]) end
  redis.call('HSET', session_key(id), side .. '_generation', generation,
    side .. '_cursor', commit[1], side .. '_saved', commit[2])
  return true
end

-- Once it is over its bound, a recording takes nothing more.
local function record(id, seq, entry, max_bytes)
  local size = #entry + RECORDING_OVERHEAD_BYTES
  if redis.call('HINCRBY', session_key(id), 'recorded_bytes', size) > tonumber(max_bytes) then return end
  redis.call('XADD', recording_key(id), '*', 'side', side, 'seq', seq, 'e', entry)
  redis.call('PEXPIREAT', recording_key(id), redis.call('PEXPIRETIME', session_key(id)))
end

local function write(id, fence, first, entries, generation, fields, commit)
  local holder, own_fence, own_until, wrote, base, head, reader, worker_until, kept_until, recording_bytes =
    unpack(redis.call('HMGET', session_key(id), side, side .. '_fence', side .. '_until', side .. '_wrote',
      side .. '_base', side .. '_generation', peer, 'worker_until', 'kept_until', 'recording_bytes'))
  if holder ~= process or own_fence ~= fence or not is_future(own_until) then return false end
  wrote, head = tonumber(wrote), tonumber(head) or 0

  -- Redis may have lost what it once confirmed. The writer then has to write it all again.
  local is_whole = first <= wrote + 1 and generation <= head + 1
  if not is_whole or generation > head and not save(id, generation, fields, commit, kept_until) then
    redis.call('HSET', session_key(id), side .. '_generation', -1, side .. '_saved', NO_CHECKPOINT)
    return false
  end

  local stream, last = STREAM_KEY[side](id), first + #entries - 1
  if last <= wrote then return true end
  redis.call('HSET', session_key(id), side .. '_wrote', last)
  if worker_until == LEFT_FOR_GOOD then return true end -- Nobody is left to read them.
  for seq = wrote + 1, last do
    local entry = entries[seq - first + 1]
    redis.call('XADD', stream, seq .. '-0', 'e', entry)
    notify(reader, ENTRY, id, seq, #entry <= CARRY_BYTES and entry or '')
    if recording_bytes then record(id, seq, entry, recording_bytes) end
  end
  if wrote == (tonumber(base) or 0) then redis.call('PEXPIREAT', stream, kept_until) end
  return true
end

local refused = {}
while at < #ARGV do
  local id, fence, first, entries = next_word(), next_word(), tonumber(next_word()), next_list()
  local generation, fields, commit = tonumber(next_word()), next_list(), next_list()
  if not write(id, fence, first, entries, generation, fields, commit) then
    refused[#refused + 1] = id
  end
end
publish()
return refused
