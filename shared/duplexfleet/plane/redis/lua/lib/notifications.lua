-- Pub/sub notifications, in the format that notifications.py reads. A script gathers them with
-- `notify` and must end with `publish`, so that each process gets one message for each call.

--#include keys: notifications_key
--#include redis/pubsub: PUBLISH

local unpublished = {}

-- `process` may be nil, because a side has no owner after Redis has lost its data.
local function notify(process, kind, id, seq, body)
  if not process then return end
  body = body or ''
  local parts = unpublished[process] or {}
  unpublished[process] = parts
  parts[#parts + 1] = struct.pack('>Bc32I8I4', kind, id, seq, #body)
  parts[#parts + 1] = body
end

-- Every subscriber is on the primary, so replicas are spared a second copy of each entry.
local function publish()
  redis.set_repl(redis.REPL_NONE)
  for process, parts in pairs(unpublished) do
    redis.call(PUBLISH, notifications_key(process), table.concat(parts))
  end
  redis.set_repl(redis.REPL_ALL)
end
