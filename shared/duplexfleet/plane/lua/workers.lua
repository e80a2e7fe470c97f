-- Returns {id, kind, model, slots, accepting, details, sessions} for each live worker.

local workers = {}
for _, id in ipairs(live_workers()) do
  local kind, model, slots, accepting, details =
    unpack(redis.call('HMGET', worker_key(id), 'kind', 'model', 'slots', 'accepting', 'details'))
  if kind then
    workers[#workers + 1] = { id, kind, model, tonumber(slots), tonumber(accepting), details,
      count_unexpired(worker_leases_key(id)) }
  end
end
return workers
