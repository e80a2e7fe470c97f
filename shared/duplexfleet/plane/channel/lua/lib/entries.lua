-- Sending entries to the peers by pub/sub.
--
-- Lua hashes every byte of each string that it makes, which is much of Redis's work. So an
-- entry is not joined to its notification. It follows as it is, on the process's second channel.
-- A process of an earlier release has no such channel, and gets its entries in the notifications.

--#include keys: entries_key
--#include constants: ENTRY, ENTRY_FOLLOWS
--#include redis/notifications: notify, publish
--#include redis/pubsub: NUMSUB, PUBLISH

local following = {} -- For each process: its entries in order, or false if it has no such channel.

local function notify_entry(process, id, seq, entry)
  if not process then return end
  if following[process] == nil then
    following[process] = (redis.pcall('PUBSUB', NUMSUB, entries_key(process))[2] or 0) > 0 and {}
  end
  local entries = following[process]
  if not entries then return notify(process, ENTRY, id, seq, entry) end
  notify(process, ENTRY_FOLLOWS, id, seq)
  entries[#entries + 1] = entry
end

local function publish_with_entries()
  publish()
  redis.set_repl(redis.REPL_NONE)
  for process, entries in pairs(following) do
    local channel = entries_key(process)
    for _, entry in ipairs(entries or {}) do redis.call(PUBLISH, channel, entry) end
  end
  redis.set_repl(redis.REPL_ALL)
end
