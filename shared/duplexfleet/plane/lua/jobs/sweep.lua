-- Forget what has expired, fail what is overdue, and take jobs back from runners that have died.
-- Returns {id, its new status} for each job of the last two sorts.

local max_tries = ARGV[2]
local CRASHED = cjson.encode({ code = 'job_crashed', message = "the job's runner was lost on its last try" })

forget_expired()
redis.call('ZREMRANGEBYSCORE', job_queues_key(), '-inf', now)

local swept = {}
for _, id in ipairs(due_in(job_checks_key())) do
  local job = read_job(id)
  if not job then
    forget(id)
  else
    if is_future(job.deadline) then retry(id, job, CRASHED, max_tries) else finish(id, job, 'failed', OVERDUE) end
    swept[#swept + 1] = { id, job.status }
  end
end
return swept
