-- Returns {id, kind, model, slots, accepting, details, aliases, sessions} for each live worker.

local workers = {}
for _, id in ipairs(live_workers()) do
  local kind, model, slots, accepting, details, aliases = unpack(redis.call('HMGET',
    worker_key(id), 'kind', 'model', 'slots', 'accepting', 'details', 'aliases'))
  if kind then
    workers[#workers + 1] = { id, kind, model, tonumber(slots), tonumber(accepting), details,
      aliases or '', count_unexpired(worker_leases_key(id)) }
  end
end
return workers
