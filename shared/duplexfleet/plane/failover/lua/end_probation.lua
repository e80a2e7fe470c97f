#!lua flags=allow-oom
-- Clears a session's count of crashes, once it has run on its new worker without harm.

--#include keys: session_key
--#include constants: CRASHES_FIELD, PROBATION_LEVEL_FIELD
--#include channel/session: has_role, read_session
--#include failover/successors: leave_probation

local process, id, fence = unpack(ARGV, 2)

if has_role(read_session(id), 'worker', process, fence) then
  redis.call('HDEL', session_key(id), CRASHES_FIELD, PROBATION_LEVEL_FIELD, 'stalls')
  leave_probation(process, id)
end
