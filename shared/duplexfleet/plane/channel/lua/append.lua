#!lua flags=allow-oom
-- Stores the next entries, and the next slices of the checkpoint, for each of one process's
-- sessions, and sends the entries to the peers. Returns {session, `WriteFailure`} for each write that
-- was not stored.
--
-- Each write is a header and then three lists: entries, checkpoint fields with their values, and a
-- commit. The commit is empty, or it is: read, wrote, the number of fields that Redis should now
-- have, and the fields to delete. The header is packed, because each argument costs Lua a string:
-- session, fence, backlog in bytes, first sequence number, the count of entries, the checkpoint's
-- generation or 0, and the lengths of the other two lists.

--#include keys: recording_key, session_key
--#include constants: CHECKPOINT_READ_SUFFIX, CHECKPOINT_WROTE_SUFFIX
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
local FENCE, UNTIL, WROTE, GENERATION = side .. '_fence', side .. '_until', side .. '_wrote', side .. '_generation'

local function expire_with_session(key, id)
  redis.call('PEXPIREAT', key, redis.call('HGET', session_key(id), 'kept_until'))
end

-- Its fields are the arguments from `fields_at` on, and its commit those from `commit_at` until
-- `end_at`. Returns false if Redis lacks an earlier checkpoint, or some of this one's fields.
local function store_checkpoint(id, generation, fields_at, commit_at, end_at)
  local stored_generation = tonumber(redis.call('HGET', session_key(id), GENERATION)) or 0
  if generation ~= stored_generation + 1 then return generation <= stored_generation end
  local key = CHECKPOINT_KEY[side](id)
  for i = fields_at, commit_at - 1, 2 do redis.call('HSET', key, ARGV[i], ARGV[i + 1]) end
  if fields_at < commit_at then expire_with_session(key, id) end
  if commit_at == end_at then return true end
  local checkpoint_read_seq, checkpoint_wrote_seq, field_count = unpack(ARGV, commit_at, commit_at + 2)
  if redis.call('HLEN', key) ~= tonumber(field_count) then return false end
  for i = commit_at + 3, end_at - 1 do redis.call('HDEL', key, ARGV[i]) end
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

-- Its entries are the arguments from `entries_at` on. Returns nil if the write was accepted.
local function write(id, fence, backlog_bytes, first_seq, generation, entries_at, fields_at, commit_at, end_at)
  local key, entry_count = session_key(id), fields_at - entries_at
  local owner, owner_fence, lease_until, wrote_seq, peer_process, worker_until, max_recording_bytes = unpack(
    redis.call('HMGET', key, side, FENCE, UNTIL, WROTE, peer, 'worker_until', 'recording_bytes'))
  if owner ~= process or tonumber(owner_fence) ~= fence or not is_future(lease_until) then return 'refused' end
  if entry_count > 0 and worker_until ~= CLOSED_BY_SIDE and not has_memory_for(backlog_bytes) then
    return 'no_memory'
  end
  wrote_seq = tonumber(wrote_seq)

  -- A write that leaves a gap shows that Redis has lost writes which it had confirmed, as in a
  -- failover to a replica. The checkpoint is then marked as missing, so that no successor loads it
  -- and the owner's next `reacquire` is told to write everything again.
  if first_seq > wrote_seq + 1
    or (generation > 0 and not store_checkpoint(id, generation, fields_at, commit_at, end_at)) then
    redis.call('HSET', key, GENERATION, LOST_GENERATION, side .. CHECKPOINT_WROTE_SUFFIX, NO_CHECKPOINT)
    return 'refused'
  end

  -- Entries up to `wrote_seq` are skipped: they come again when the reply to a write was lost.
  local stream, last_seq = STREAM_KEY[side](id), first_seq + entry_count - 1
  if last_seq <= wrote_seq then return end
  redis.call('HSET', key, WROTE, last_seq)
  -- A gateway may still write after the worker has closed the session. Nobody will read that input,
  -- so it is not stored. It was counted above so that the gateway's next write shows no gap.
  if worker_until == CLOSED_BY_SIDE then return end
  for seq = wrote_seq + 1, last_seq do
    local entry = ARGV[entries_at + seq - first_seq]
    if not redis.call('XADD', stream, 'NOMKSTREAM', seq, ENTRY_FIELD, entry) then
      redis.call('XADD', stream, seq, ENTRY_FIELD, entry)
      expire_with_session(stream, id)
    end
    notify_entry(peer_process, id, seq, #entry <= MAX_PUBLISHED_BYTES and entry or '')
    if max_recording_bytes then add_to_recording(id, seq, entry, max_recording_bytes) end
  end
end

local failures, at = {}, 4
while ARGV[at] do
  local id, fence, backlog_bytes, first_seq, entry_count, generation, field_words, commit_words =
    struct.unpack('>c32I8I8I8I4I8I4I4', ARGV[at])
  local fields_at = at + 1 + entry_count
  local commit_at = fields_at + field_words
  local end_at = commit_at + commit_words
  local failure = write(id, fence, backlog_bytes, first_seq, generation, at + 1, fields_at, commit_at, end_at)
  if failure then failures[#failures + 1] = { id, failure } end
  at = end_at
end
publish_with_entries()
return failures
