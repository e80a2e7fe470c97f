-- Returns a row for each sort of live worker: {kind, model, slots, accepting, the details of one,
-- aliases, workers, their taken slots, their empty slots}.
--
-- Every gateway asks for this at each scrape, and working it out reads every worker. So a cluster
-- with `min_workers` or more keeps the answer, for `kept_ms_per_worker` for each of them. Its cost
-- in a second then depends on neither the workers nor the gateways.

--#include keys: worker_key, worker_slots_key, worker_summary_key, workers_key
--#include redis/expiring_sets: count_unexpired, list_unexpired
--#include redis/pubsub: is_cluster

local min_workers, kept_ms_per_worker = tonumber(ARGV[2]), tonumber(ARGV[3])
local WORKERS, TAKEN_SLOTS, EMPTY_SLOTS = 7, 8, 9

local function summarize(ids)
  local rows, row_by_sort = {}, {}
  for _, id in ipairs(ids) do
    local kind, model, slots, accepting, details, aliases = unpack(redis.call('HMGET',
      worker_key(id), 'kind', 'model', 'slots', 'accepting', 'details', 'aliases'))
    if kind then
      local voices = table.concat(cjson.decode(details).voices or {}, ' ')
      local sort = table.concat({ kind, model, slots, accepting, aliases or '', voices }, '\n')
      local row, taken_slots = row_by_sort[sort], count_unexpired(worker_slots_key(id))
      if not row then
        row = { kind, model, tonumber(slots), tonumber(accepting), details, aliases or '', 0, 0, 0 }
        rows[#rows + 1], row_by_sort[sort] = row, row
      end
      row[WORKERS], row[TAKEN_SLOTS] = row[WORKERS] + 1, row[TAKEN_SLOTS] + taken_slots
      row[EMPTY_SLOTS] = row[EMPTY_SLOTS] + math.max(slots - taken_slots, 0)
    end
  end
  return rows
end

local kept = is_cluster and redis.call('GET', worker_summary_key())
if kept then return cmsgpack.unpack(kept) end
local ids = list_unexpired(workers_key())
local rows = summarize(ids)
if is_cluster and #ids >= min_workers then
  -- A full Redis refuses this, and so does the ACL of a user who may only read. Both still get the answer.
  redis.pcall('SET', worker_summary_key(), cmsgpack.pack(rows), 'PX', #ids * kept_ms_per_worker)
end
return rows
