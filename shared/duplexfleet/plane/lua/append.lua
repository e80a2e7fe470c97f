-- Append entries, given as (session, fence, sequence number, entry), and ring the peers.
-- Returns the sessions whose entries were refused.

local side = ARGV[2]
local peer = PEER[side]
local CARRY_BYTES = 32768 -- Larger entries would overflow a subscriber's buffer.

local function open_writer(id, fence)
  local fields = redis.call('HMGET', session_key(id), side .. '_fence', side .. '_until',
    side .. '_wrote', peer, 'worker_until', 'kept_until')
  local closed = fields[5] == '0'
  return {
    allowed = fields[1] == fence and is_future(fields[2]) and not closed,
    wrote = tonumber(fields[3]), peer = fields[4], kept_until = fields[6],
  }
end

local writers = {}
for i = 3, #ARGV, 4 do
  local id, seq, entry = ARGV[i], tonumber(ARGV[i + 2]), ARGV[i + 3]
  local writer = writers[id] or open_writer(id, ARGV[i + 1])
  writers[id] = writer
  if writer.allowed and seq == writer.wrote + 1 then
    local stream = STREAM_KEY[side](id)
    redis.call('XADD', stream, ARGV[i + 2] .. '-0', 'e', entry)
    if seq == 1 then redis.call('PEXPIREAT', stream, writer.kept_until) end
    redis.call('HSET', session_key(id), side .. '_wrote', ARGV[i + 2])
    writer.wrote = seq
    notify(writer.peer, ENTRY, id, seq, #entry <= CARRY_BYTES and entry or '')
  elseif writer.allowed and seq > writer.wrote then
    -- Redis has lost entries that it once confirmed. End the lease: a gap must not pass unseen.
    redis.call('HSET', session_key(id), side .. '_until', now)
    writer.allowed = false
  end
end
publish()

local refused = {}
for id, writer in pairs(writers) do
  if not writer.allowed then refused[#refused + 1] = id end
end
return refused
