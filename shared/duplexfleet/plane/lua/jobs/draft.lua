-- Begin a job that is still being received. The arguments after `id` are the fields of its record.
-- Returns whose limit it would pass, if anyone's.

local id, job = ARGV[2], { status = 'draft' }
for i = 3, #ARGV, 2 do job[ARGV[i]] = ARGV[i + 1] end

if read_job(id) then return end
local full = lacks_room(job, RECORD_BYTES)
if full then return full end
update(id, {}, job)
set_size(id, job, 'upload', 0)
keep_job(id, job, now + DRAFT_MS)
