-- What admission would say of a model, to a key that may use these models (JSON; null is any).
-- Returns {its kind, whether it is allowed}, or {} if the fleet does not know it.

local wanted, models = ARGV[2], cjson.decode(ARGV[3])
local kind = kind_of(wanted)

if not kind then return {} end
if models == cjson.null then return { kind, 1 } end
for _, name in ipairs(models) do
  local function serves(worker) return worker.names[wanted] and worker.model == name end
  if name == wanted or name == kind or (wanted == kind and kind_of(name) == kind)
    or #workers_that(serves) > 0 then
    return { kind, 1 }
  end
end
return { kind, 0 }
