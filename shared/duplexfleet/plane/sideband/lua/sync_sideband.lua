#!lua flags=allow-oom
-- All that one end of a sideband does while it lasts: it renews its lease, appends the entries from
-- `first_seq` on, and reads up to `max_read` of the other end's after `read_seq`. Returns a `SidebandReport`.
--
-- The other end is known to have read this one's entries up to `base_seq`. The caller still has all
-- later ones, and sends them again if the report shows that Redis lacks them.

--#include keys: sideband_key, sidebands_key
--#include redis/clock: now_ms
--#include redis/expiring_sets: set_member_expiry
--#include redis/memory: BACKLOG_SHARE, free_bytes_below
--#include redis/notifications: publish
--#include sideband/calls: OTHER_END, wake_end
--#include sideband/ends: WRITTEN_BY, presence_of

local id, sideband, which, process, lease_ms, read_seq, max_read, backlog_bytes, base_seq, first_seq =
  unpack(ARGV, 2, 11)
local ENTRIES_AT = 12
-- A sideband that keeps up stays below this backlog, and goes on however full Redis is.
local SMALL_BACKLOG_BYTES = 65536

local other, key, lease_until = OTHER_END[which], sideband_key(sideband), now_ms + lease_ms
local written, read = WRITTEN_BY[which](sideband), WRITTEN_BY[other](sideband)
local presence = presence_of(id, sideband, other)
local wrote_seq, other_wrote_seq, other_read_seq, packed_error = unpack(
  redis.call('HMGET', key, which .. '_wrote', other .. '_wrote', other .. '_read', other .. '_closed'))
wrote_seq = math.max(wrote_seq or 0, base_seq)

local function has_memory()
  return tonumber(backlog_bytes) <= SMALL_BACKLOG_BYTES or tonumber(backlog_bytes) < free_bytes_below(BACKLOG_SHARE)
end

-- Entries up to `wrote_seq` are skipped: they come again when the reply to a write was lost.
local last_seq = first_seq + #ARGV - ENTRIES_AT
if presence ~= 'closed' and tonumber(first_seq) <= wrote_seq + 1 and last_seq > wrote_seq and has_memory() then
  for seq = wrote_seq + 1, last_seq do
    redis.call('XADD', written, seq, 'e', ARGV[ENTRIES_AT + seq - first_seq])
  end
  wrote_seq = last_seq
  wake_end(sideband, other)
end

redis.call('HSET', key,
  which, process, which .. '_until', lease_until, which .. '_wrote', wrote_seq, which .. '_read', read_seq)
redis.call('XTRIM', read, 'MINID', read_seq + 1)
for _, each in ipairs({ key, written, read }) do
  if redis.call('PEXPIRETIME', each) < lease_until then redis.call('PEXPIREAT', each, lease_until) end
end
-- Only the call's end keeps the place, so a sideband that it has dropped is never served twice.
if which == 'call' then set_member_expiry(sidebands_key(id), sideband, lease_until) end
publish()

local entries = max_read ~= '0' and redis.call('XRANGE', read, read_seq + 1, '+', 'COUNT', max_read) or {}
other_wrote_seq, other_read_seq = tonumber(other_wrote_seq) or 0, tonumber(other_read_seq) or 0
return { presence, packed_error or '', wrote_seq, other_wrote_seq, other_read_seq, entries }
