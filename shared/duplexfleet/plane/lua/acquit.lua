-- A session has run on its new worker without harm: its trial is over.

local process, id, fence = unpack(ARGV, 2)

if holds(read_session(id), 'worker', process, fence) then
  redis.call('HDEL', session_key(id), 'tries', 'trial')
  redis.call('ZREM', worker_trials_key(process), id)
end
