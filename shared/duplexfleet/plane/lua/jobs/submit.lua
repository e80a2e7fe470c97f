-- Queue a draft. Returns the job's fields: none if the draft has expired.

local id, type, model, kind, is_guess = unpack(ARGV, 2)
local job = read_job(id)

if job and job.status == 'draft' then
  update(id, job, { type = type, model = model, kind = kind, queue = model ~= '' and model or type,
    created_at = now, place_ms = now, deadline = now + job.timeout_ms, retries = 0, is_guess = is_guess })
  redis.call('ZADD', jobs_key(), 0, id)
  redis.call('ZADD', tenant_jobs_key(job.tenant), 0, id)
  keep_job(id, job, job.deadline + job.retention_ms)
  queue(id, job)
end
return redis.call('HGETALL', job_key(id))
