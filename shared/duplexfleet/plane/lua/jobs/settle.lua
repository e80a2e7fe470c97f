-- A runner ends its turn, with a `Verdict`. Returns whether the job was still that runner's.

local id, holder, verdict, error, max_tries = unpack(ARGV, 2)
local job = held_job(id, holder)

if not job then return 0 end
if verdict == 'completed' then
  update(id, job, { started_at = job.started_at or now })
  finish(id, job, verdict)
elseif verdict == 'failed' then
  finish(id, job, verdict, error)
elseif verdict == 'retried' then
  retry(id, job, error, max_tries)
else
  if verdict == 'deferred' then update(id, job, { place_ms = now }) end
  queue(id, job)
end
return 1
