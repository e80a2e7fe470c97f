-- arq's own keys, written here so that a job's record and its place in a queue change together.
-- Each turn of a job is an arq job of its own, so a runner that is late can disturb no later turn.

local function arq_id(id, job) return job_key(id) .. ':' .. job.turn end

-- arq takes a place for the millisecond at which a job is due. Ours are in seconds, so they are
-- long past by any runner's clock.
local function enqueue(id, job, expiry)
  local call = { f = 'run', a = { id, job.turn }, k = {}, t = cjson.null, et = now }
  redis.call('SET', 'arq:job:' .. arq_id(id, job), cjson.encode(call), 'PXAT', expiry)
  redis.call('ZADD', job_queue_key(job.queue), job.place_ms / 1000, arq_id(id, job))
  outlive(job_queue_key(job.queue), expiry)
  redis.call('ZADD', job_queues_key(), 'GT', expiry, job.queue)
  outlive(job_queues_key(), expiry)
end

local function dequeue(id, job)
  redis.call('ZREM', job_queue_key(job.queue), arq_id(id, job))
  redis.call('DEL', 'arq:job:' .. arq_id(id, job), 'arq:retry:' .. arq_id(id, job))
end
