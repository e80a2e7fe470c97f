--#include keys: notifications_key
--#include redis/pubsub: NUMSUB

-- Whether a process has its pub/sub connection to this shard. The system closes that when the process
-- dies, but not when it freezes or its machine is lost. Returns nil if an ACL forbids asking.
local function is_subscribed(process)
  local count = redis.pcall('PUBSUB', NUMSUB, notifications_key(process))[2]
  return count and count > 0
end
