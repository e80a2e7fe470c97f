#!lua flags=allow-oom
-- Stores the next entries, and the next slices of the checkpoint, for each of one process's
-- sessions, and sends the entries to the peers. Returns {session, `WriteFailure`} for each write that
-- was not stored.
--
-- Each write is: session, fence, backlog in bytes, first sequence number, entries, checkpoint
-- generation, checkpoint fields with their values, and a commit. The commit is empty, or it is: read,
-- wrote, the number of fields that Redis should now have, and the fields to delete. Each list comes
-- after its length.

--#include keys: recording_key, session_key
--#include constants: CHECKPOINT_READ_SUFFIX, CHECKPOINT_WROTE_SUFFIX, STREAM_BASE_SUFFIX
--#include redis/clock: is_future
--#include redis/memory: BACKLOG_SHARE, STORAGE_SHARE, free_bytes_below
--#include channel/entries: notify_entry, publish_with_entries
--#include channel/sides: CHECKPOINT_KEY, CLOSED_BY_SIDE, NO_CHECKPOINT, PEER, STREAM_KEY

local side, process = ARGV[2], ARGV[3]
local peer = PEER[side]
-- A larger entry is announced without its bytes, and the peer reads it from the stream. Otherwise a
-- burst of them would overflow the subscriber's output buffer, and Redis would disconnect it.
local MAX_PUBLISHED_BYTES = 32768
-- A call that keeps up stays below this backlog, and goes on however full Redis is.
local SMALL_BACKLOG_BYTES = 262144
local ENTRY_FIELD = 'e' -- The field of a stream's record that has the entry's bytes.
local RECORDING_OVERHEAD_BYTES = 32
local LOST_GENERATION = -1 -- It is below any generation that an owner can claim.

-- These are joined once, and not for each session.
local FENCE, UNTIL, WROTE = side .. '_fence', side .. '_until', side .. '_wrote'
local STREAM_BASE, GENERATION = side .. STREAM_BASE_SUFFIX, side .. '_generation'

local arguments_read = 3
local function next_argument()
  arguments_read = arguments_read + 1
  return ARGV[arguments_read]
end

local function next_list()
  local list = {}
  for i = 1, tonumber(next_argument()) do list[i] = next_argument() end
  return list
end

-- Returns false if a commit finds that Redis lacks some of the checkpoint's fields.
local function store_checkpoint(id, generation, fields, commit, kept_until)
  local key = CHECKPOINT_KEY[side](id)
  for i = 1, #fields, 2 do redis.call('HSET', key, fields[i], fields[i + 1]) end
  if #fields > 0 then redis.call('PEXPIREAT', key, kept_until) end
  if #commit == 0 then return true end
  local checkpoint_read_seq, checkpoint_wrote_seq, field_count = unpack(commit, 1, 3)
  if redis.call('HLEN', key) ~= tonumber(field_count) then return false end
  for i = 4, #commit do redis.call('HDEL', key, commit[i]) end
  redis.call('HSET', session_key(id), GENERATION, generation,
    side .. CHECKPOINT_READ_SUFFIX, checkpoint_read_seq,
    side .. CHECKPOINT_WROTE_SUFFIX, checkpoint_wrote_seq)
  return true
end

-- The byte count goes on rising past the bound, so a recording that is full never takes a later,
-- smaller entry and has no holes. When memory is short, the count is taken past the bound at once.
local function add_to_recording(id, seq, entry, max_bytes)
  local size_bytes = #entry + RECORDING_OVERHEAD_BYTES
  if free_bytes_below(STORAGE_SHARE) < size_bytes then size_bytes = size_bytes + max_bytes end
  if redis.call('HINCRBY', session_key(id), 'recorded_bytes', size_bytes) > tonumber(max_bytes) then return end
  redis.call('XADD', recording_key(id), '*', 'side', side, 'seq', seq, ENTRY_FIELD, entry)
  redis.call('PEXPIREAT', recording_key(id), redis.call('PEXPIRETIME', session_key(id)))
end

-- A backlog may grow until it is as large as the memory that is left. One stalled client thus takes
-- half of that at most, the next one half of the rest, and together they never fill Redis.
local function has_memory_for(backlog_bytes)
  return backlog_bytes <= SMALL_BACKLOG_BYTES or backlog_bytes < free_bytes_below(BACKLOG_SHARE)
end

-- Returns nil if the write was accepted.
local function write(id, fence, backlog_bytes, first_seq, entries, generation, fields, commit)
  local key = session_key(id)
  local owner, owner_fence, lease_until, wrote_seq, base_seq, stored_generation,
    peer_process, worker_until, kept_until, max_recording_bytes = unpack(redis.call('HMGET', key,
      side, FENCE, UNTIL, WROTE, STREAM_BASE, GENERATION, peer, 'worker_until', 'kept_until', 'recording_bytes'))
  if owner ~= process or owner_fence ~= fence or not is_future(lease_until) then return 'refused' end
  if #entries > 0 and worker_until ~= CLOSED_BY_SIDE and not has_memory_for(backlog_bytes) then return 'no_memory' end
  wrote_seq, stored_generation = tonumber(wrote_seq), tonumber(stored_generation) or 0

  -- A write that leaves a gap shows that Redis has lost writes which it had confirmed, as in a
  -- failover to a replica. The checkpoint is then marked as missing, so that no successor loads it
  -- and the owner's next `reacquire` is told to write everything again.
  local has_gap = first_seq > wrote_seq + 1 or generation > stored_generation + 1
  local is_new_checkpoint = generation > stored_generation
  if has_gap or (is_new_checkpoint and not store_checkpoint(id, generation, fields, commit, kept_until)) then
    redis.call('HSET', key, GENERATION, LOST_GENERATION, side .. CHECKPOINT_WROTE_SUFFIX, NO_CHECKPOINT)
    return 'refused'
  end

  -- Entries up to `wrote_seq` are skipped: they come again when the reply to a write was lost.
  local stream, last_seq = STREAM_KEY[side](id), first_seq + #entries - 1
  if last_seq <= wrote_seq then return end
  redis.call('HSET', key, WROTE, last_seq)
  -- A gateway may still write after the worker has closed the session. Nobody will read that input,
  -- so it is not stored. It was counted above so that the gateway's next write shows no gap.
  if worker_until == CLOSED_BY_SIDE then return end
  for seq = wrote_seq + 1, last_seq do
    local entry = entries[seq - first_seq + 1]
    redis.call('XADD', stream, seq .. '-0', ENTRY_FIELD, entry)
    notify_entry(peer_process, id, seq, #entry <= MAX_PUBLISHED_BYTES and entry or '')
    if max_recording_bytes then add_to_recording(id, seq, entry, max_recording_bytes) end
  end
  -- A stream that XADD has just created has no expiry yet.
  local is_new_stream = wrote_seq == (tonumber(base_seq) or 0)
  if is_new_stream then redis.call('PEXPIREAT', stream, kept_until) end
end

local failures = {}
while arguments_read < #ARGV do
  local id, fence, backlog_bytes = next_argument(), next_argument(), tonumber(next_argument())
  local first_seq, entries = tonumber(next_argument()), next_list()
  local generation, fields, commit = tonumber(next_argument()), next_list(), next_list()
  local failure = write(id, fence, backlog_bytes, first_seq, entries, generation, fields, commit)
  if failure then failures[#failures + 1] = { id, failure } end
end
publish_with_entries()
return failures
