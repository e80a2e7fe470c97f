-- What jobs hold in Redis. A job's charge outlasts its keys until it is forgotten, which whoever
-- needs room does first: so the totals are exact, and no crash can leak a byte.

local PART_KEY = { upload = job_upload_key, result = job_result_key }
local RECORD_BYTES = 4096 -- What a job costs beyond its upload and its result.
local INTAKE_SHARE = 0.75 -- Of a limit. The rest is for results, or a full queue could never empty.
local DRAFT_MS = 60000
local JOBS_PER_SCRIPT = 100

local function outlive(key, expiry)
  if redis.call('PEXPIRETIME', key) < expiry then redis.call('PEXPIREAT', key, expiry) end
end

-- Nil if there is none.
local function read_job(id)
  local job, flat = {}, redis.call('HGETALL', job_key(id))
  for i = 1, #flat, 2 do job[flat[i]] = flat[i + 1] end
  return job.version and job or nil
end

local function held_job(id, holder)
  local job = read_job(id)
  return job and job.holder == holder and job or nil
end

local function update(id, job, changes)
  for field, value in pairs(changes) do
    job[field] = value
    redis.call('HSET', job_key(id), field, value)
  end
end

local function keep_job(id, job, expiry)
  update(id, job, { expires_at = expiry })
  redis.call('ZADD', job_expiries_key(), expiry, id)
  for _, key in ipairs({ job_key(id), job_upload_key(id), job_result_key(id) }) do
    redis.call('PEXPIREAT', key, expiry)
  end
  for _, key in ipairs({ job_expiries_key(), job_bytes_key(), jobs_key(), tenant_jobs_key(job.tenant) }) do
    outlive(key, expiry)
  end
end

local function charge_of(id)
  local bytes, tenant = (redis.call('HGET', job_bytes_key(), id) or '0 '):match('^(%d+) (.*)$')
  return tonumber(bytes), tenant
end

local function charge(id, tenant, bytes)
  local growth = bytes - charge_of(id)
  for _, account in ipairs({ 'fleet', 'tenant:' .. tenant }) do
    if redis.call('HINCRBY', job_bytes_key(), account, growth) == 0 then
      redis.call('HDEL', job_bytes_key(), account)
    end
  end
  if bytes > 0 then
    redis.call('HSET', job_bytes_key(), id, string.format('%.0f %s', bytes, tenant))
  else
    redis.call('HDEL', job_bytes_key(), id)
  end
end

local function set_size(id, job, part, bytes)
  update(id, job, { [part .. '_bytes'] = bytes })
  charge(id, job.tenant, RECORD_BYTES + (job.upload_bytes or 0) + (job.result_bytes or 0))
end

local function drop(id, job, part)
  redis.call('UNLINK', PART_KEY[part](id))
  set_size(id, job, part, 0)
end

local function forget(id)
  local _, tenant = charge_of(id)
  -- A full Redis refuses a script whose first write could take memory.
  redis.call('UNLINK', job_key(id), job_upload_key(id), job_result_key(id))
  charge(id, tenant, 0)
  for _, key in ipairs({ job_expiries_key(), job_checks_key(), jobs_key(), tenant_jobs_key(tenant) }) do
    redis.call('ZREM', key, id)
  end
end

local function due_in(key)
  return redis.call('ZRANGE', key, '-inf', '(' .. now, 'BYSCORE', 'LIMIT', 0, JOBS_PER_SCRIPT)
end

local function forget_expired()
  for _, id in ipairs(due_in(job_expiries_key())) do forget(id) end
end

-- Whose limit this many more bytes would pass, if anyone's. The operator has only the fleet's.
local function lacks_room(job, bytes)
  forget_expired()
  local share = job.status == 'draft' and INTAKE_SHARE or 1
  local function is_over(account, limit)
    return (redis.call('HGET', job_bytes_key(), account) or 0) + bytes > limit * share
  end
  if job.tenant ~= '' and is_over('tenant:' .. job.tenant, job.max_tenant_bytes) then return 'tenant' end
  return is_over('fleet', job.max_fleet_bytes) and 'fleet'
end
