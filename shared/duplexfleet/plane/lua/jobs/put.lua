-- Store one field of a job's upload or result, if there is room for `rest_bytes`: it, and what is
-- known to follow. If it is not stored, returns 'lost', 'never', or whose limit it would pass now.

local id, holder, part, field, data, rest_bytes = unpack(ARGV, 2)
local job, key = held_job(id, holder), PART_KEY[part](id)

if not job then return 'lost' end
if redis.call('HEXISTS', key, field) == 1 then return end
local limit = math.min(job.max_fleet_bytes, job.tenant ~= '' and job.max_tenant_bytes or math.huge)
if part == 'result' and charge_of(id) + rest_bytes > limit then return 'never' end
local full = lacks_room(job, rest_bytes)
if full then return full end
redis.call('HSET', key, field, data)
set_size(id, job, part, (job[part .. '_bytes'] or 0) + #data)
keep_job(id, job, job.status == 'draft' and now + DRAFT_MS or tonumber(job.expires_at))
