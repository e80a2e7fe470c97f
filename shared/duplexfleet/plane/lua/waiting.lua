-- Returns {kind, callers, jobs} for each kind that the fleet knows. It changes nothing.

local rows, by_kind, kinds = {}, {}, {}

local function row_of(kind)
  if not by_kind[kind] then
    by_kind[kind] = { kind, 0, 0 }
    rows[#rows + 1] = by_kind[kind]
  end
  return by_kind[kind]
end

for _, kind in pairs(BUILT_IN_KINDS) do row_of(kind) end
for _, kind in ipairs(redis.call('HVALS', kinds_key())) do row_of(kind) end
for column, key in pairs({ [2] = waiting_key(), [3] = waiting_jobs_key() }) do
  for _, member in ipairs(redis.call('ZRANGE', key, now + 1, '+inf', 'BYSCORE')) do
    local name = member:sub(ID_CHARS + 1)
    kinds[name] = kinds[name] or kind_of(name)
    if kinds[name] then
      local row = row_of(kinds[name])
      row[column] = row[column] + 1
    end
  end
end
return rows
