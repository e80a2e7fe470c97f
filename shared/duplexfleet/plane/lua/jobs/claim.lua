-- A runner takes a job's turn, and its lease. Returns the job's fields: none if that turn is over,
-- or another's.

local id, turn, holder, lease_ms = unpack(ARGV, 2)
local job = read_job(id)

if not job or job.finished_at or job.turn ~= turn or (job.holder ~= '' and job.holder ~= holder) then
  return {}
end
dequeue(id, job)
update(id, job, { holder = holder })
check_at(id, job, now + lease_ms)
return redis.call('HGETALL', job_key(id))
