-- A job's life: draft, queued, running, and then completed, failed or cancelled. Its `holder` is
-- the gateway that receives it or the runner whose turn it is, and only the holder can write to it.

local OVERDUE = cjson.encode({ code = 'job_expired', message = 'the job was not done within --job-timeout' })

-- The sweep looks at it then, unless this is called again before.
local function check_at(id, job, time)
  redis.call('ZADD', job_checks_key(), math.min(time, job.deadline), id)
  outlive(job_checks_key(), tonumber(job.expires_at))
end

local function queue(id, job)
  drop(id, job, 'result')
  update(id, job, { status = 'queued', holder = '', progress = 0, turn = (job.turn or 0) + 1 })
  enqueue(id, job, tonumber(job.expires_at))
  check_at(id, job, job.deadline)
end

local function finish(id, job, status, error)
  dequeue(id, job)
  drop(id, job, 'upload')
  if status == 'completed' then job.progress = 1 else drop(id, job, 'result') end
  update(id, job, { status = status, holder = '', progress = job.progress, finished_at = now, error = error })
  redis.call('ZREM', job_checks_key(), id)
  keep_job(id, job, now + job.retention_ms)
end

local function retry(id, job, error, max_tries)
  if job.retries + 1 >= tonumber(max_tries) then return finish(id, job, 'failed', error) end
  update(id, job, { retries = job.retries + 1 })
  queue(id, job)
end
