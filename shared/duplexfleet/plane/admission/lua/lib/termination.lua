-- Ending a session from outside: an operator's kick, or a job's preemption.

--#include keys: session_key
--#include constants: CHANGED, TERMINATION_FIELD
--#include redis/notifications: notify
--#include redis/shards: partition_update
--#include channel/session: read_session

-- Asks both sides to end the session with this error code. They learn of it at their next sync.
local terminate = partition_update('terminate', function(id, error_code)
  local session = read_session(id)
  if not next(session) or session.closed_at then return end
  if redis.call('HSETNX', session_key(id), TERMINATION_FIELD, error_code) == 1 then
    notify(session.gateway, CHANGED, id, 0)
    notify(session.worker, CHANGED, id, 0)
  end
end)
