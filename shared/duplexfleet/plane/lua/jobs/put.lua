-- Store one field of a job's upload or result. Returns 'lost', or whose limit it would pass, if it
-- is not stored.

local id, holder, part, field, data = unpack(ARGV, 2)
local job, key = held_job(id, holder), PART_KEY[part](id)

if not job then return 'lost' end
if redis.call('HEXISTS', key, field) == 1 then return end
local full = lacks_room(job, #data)
if full then return full end
redis.call('HSET', key, field, data)
set_size(id, job, part, (job[part .. '_bytes'] or 0) + #data)
keep_job(id, job, job.status == 'draft' and now + DRAFT_MS or tonumber(job.expires_at))
