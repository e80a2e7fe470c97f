-- Counts each open session once, whether it has one worker, none, or a successor as well. It only
-- reads. Returns {the fleet's reservations, the gateways' --max-sessions or nil, rows}, with a row
-- {model, kind, reservations, jobs, sessions that wait to move} for each model that has a session.

--#include keys: fleet_reservations_key, job_sessions_key, kinds_key, limit_flag_key, line_key
--#include keys: model_reservations_key, waiting_key
--#include redis/clock: is_future, now_ms
--#include redis/expiring_sets: count_unexpired, is_unexpired, list_unexpired
--#include channel/peek: peek_session
--#include channel/session: table_from

-- A moving session stands in line with a time in milliseconds, and a new caller with one in
-- microseconds. This is far above the first, and far below the second.
local LAST_MOVE_ARRIVAL = string.format('%.0f', now_ms * 10)

local function count_waiting_moves(model)
  local count = 0
  for _, id in ipairs(redis.call('ZRANGE', line_key(model), '-inf', LAST_MOVE_ARRIVAL, 'BYSCORE')) do
    if is_unexpired(waiting_key(), id .. model) then count = count + 1 end
  end
  return count
end

-- A job has no reservation, so its record is read.
local jobs_by_model = {}
for _, job in pairs(peek_session(list_unexpired(job_sessions_key()))) do
  if job.model and is_future(job.gateway_until) and not job.closed_at then
    jobs_by_model[job.model] = (jobs_by_model[job.model] or 0) + 1
  end
end

local rows = {}
for name, kind in pairs(table_from(redis.call('HGETALL', kinds_key()), 1)) do
  local reservations, jobs = count_unexpired(model_reservations_key(name)), jobs_by_model[name] or 0
  if reservations + jobs > 0 then rows[#rows + 1] = { name, kind, reservations, jobs, count_waiting_moves(name) } end
end
return { count_unexpired(fleet_reservations_key()), redis.call('GET', limit_flag_key()), rows }
