-- Give a job whose type was guessed another. It enters that one's queue when its turn is settled.

local id, holder, type, model, kind, spec = unpack(ARGV, 2)
local job = held_job(id, holder)

if job then
  update(id, job, { type = type, model = model, kind = kind, queue = model, is_guess = 0 })
  redis.call('HSET', job_upload_key(id), 'spec', spec)
end
