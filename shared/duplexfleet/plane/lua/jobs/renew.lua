-- Renew a runner's lease. `progress` is empty until the job has had a slot.
-- Returns whether the job is still that runner's.

local id, holder, lease_ms, progress = unpack(ARGV, 2)
local job = held_job(id, holder)

if not job then return 0 end
if progress ~= '' then
  update(id, job, { status = 'running', progress = progress, started_at = job.started_at or now })
end
check_at(id, job, now + lease_ms)
return 1
