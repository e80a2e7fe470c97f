-- Tells whether admission could ever give the `wanted` model or kind to an API key. `allowed` is
-- the key's list of models and kinds as JSON, or null if the key may use any.
-- Returns {the model's kind, whether it is allowed}, or {} if the fleet does not know the name.

--#include admission/workers: accepting_workers, kind_of

local wanted, allowed, built_in_kinds = ARGV[2], cjson.decode(ARGV[3]), cjson.decode(ARGV[4])
local kind = kind_of(wanted, built_in_kinds)

-- Whether this entry of the key's list covers the wanted name.
local function permits(entry)
  if entry == wanted or entry == kind then return true end
  -- The caller asks for a whole kind, and the key may use one model of that kind.
  if wanted == kind and kind_of(entry, built_in_kinds) == kind then return true end
  -- The caller asks for an alias, under which a worker serves a model that the key may use.
  return #accepting_workers(wanted, function(worker) return worker.model == entry end) > 0
end

if not kind then return {} end
if allowed == cjson.null then return { kind, 1 } end
for _, entry in ipairs(allowed) do
  if permits(entry) then return { kind, 1 } end
end
return { kind, 0 }
