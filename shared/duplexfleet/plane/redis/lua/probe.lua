#!lua flags=allow-oom
-- Tries each sort of thing that the fleet does in Redis, and leaves nothing behind. In a dry run
-- it writes nothing, and asks the ACL instead. Returns {the steps that were refused, whether any write
-- was allowed, whether admission has stopped for lack of memory, bytes used, maxmemory}.

--#include keys: notifications_key, probe_key
--#include redis/memory: ADMISSION_SHARE, free_bytes_below, read_memory
--#include redis/pubsub: PUBLISH, SUBSCRIBE

local is_dry_run = ARGV[2] == '1'
local key, channel = probe_key(), notifications_key('probe')
local WRITES = { { 'SET', key, 1 }, { 'HSET', key, 'field', 1 }, { 'ZADD', key, 1, 'member' },
  { 'XADD', key, '1-0', 'field', 1 } }
local refused = {}

-- A script cannot subscribe, so that is only ever asked about.
local function try(step)
  local is_allowed = redis.acl_check_cmd(unpack(step))
  if not is_allowed then
    refused[#refused + 1] = step[1] .. ' on ' .. step[2]
  elseif not is_dry_run and step[1] ~= SUBSCRIBE then
    redis.call(unpack(step))
  end
  return is_allowed
end

redis.set_repl(redis.REPL_NONE)
local may_write = try({ 'DEL', key })
for _, step in ipairs(WRITES) do
  -- Without DEL, a write could not be taken back.
  if may_write and try(step) then try({ 'DEL', key }) end
end
try({ PUBLISH, channel, '' })
try({ SUBSCRIBE, channel })
return { refused, may_write and 1 or 0, free_bytes_below(ADMISSION_SHARE) < 0 and 1 or 0, read_memory() }
