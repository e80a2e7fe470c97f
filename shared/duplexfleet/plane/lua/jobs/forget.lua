-- Remove a draft or a finished job, with all that it holds.

local id = ARGV[2]
local job = read_job(id)

if job and (job.status == 'draft' or job.finished_at) then forget(id) end
