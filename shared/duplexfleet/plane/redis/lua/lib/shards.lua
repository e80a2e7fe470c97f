-- Functions that work on another shard's keys. remote_calls.py is the other half.
--
-- Without a cluster all keys are one shard. These functions then simply run, and a script is one
-- atomic step. On a cluster a script runs on control or on one partition, and its calls of the other
-- shards are returned to Python, which has call.lua make them there. There are two kinds:
--
--   An update runs after the script has ended. It returns true here, whatever it will return there.
--   A question stops the script. Once Python has the answer, it runs the script again from its start.
--   So a script asks before it writes anything that would change its second run. The answer may be
--   a moment old by then, and it is nil if that shard is away.
--
-- Both may run twice. They take at least one argument, all plain data. A time is a duration where
-- it can be, because each node has its own clock.

--#include constants: CONTROL, PARTITION_CHARS

local own_tag = ARGV[1]:match('{(.*)}') -- It is nil without a cluster.
local questions, updates, answers = {}, {}, {}

-- Python adds the answers so far after the script's own arguments, and then their count.
for _ = 1, own_tag and tonumber(table.remove(ARGV)) or 0 do
  local packed = table.remove(ARGV)
  answers[table.remove(ARGV)] = packed
end

local function is_here(tag) return not own_tag or tag == own_tag end

local function partition_of(id) return id:sub(1, PARTITION_CHARS) end

local function update(tag, name, work, ...)
  if is_here(tag) then return work(...) end
  updates[#updates + 1] = { tag, name, cmsgpack.pack(...) }
  return true
end

local function ask(tag, name, work, id, ...)
  if is_here(tag) then return work(id, ...) end
  local packed = answers[name .. ':' .. id]
  if not packed then
    questions[#questions + 1] = { tag, name .. ':' .. id, cmsgpack.pack(id, ...) }
  elseif packed ~= '' then
    return cmsgpack.unpack(packed)
  end
end

local function stop_for_answers()
  if #questions > 0 then error(questions) end
end

-- Each of these four makes a function of `work`. call.lua must list it under `name`.

local function control_update(name, work)
  return function(...) return update(CONTROL, name, work, ...) end
end

-- Its first argument is a session's id.
local function partition_update(name, work)
  return function(id, ...) return update(partition_of(id), name, work, id, ...) end
end

-- Its first argument is a session's id, and a script has one answer for each id.
local function control_question(name, work)
  return function(...)
    local answer = ask(CONTROL, name, work, ...)
    stop_for_answers()
    return answer
  end
end

-- It takes a session's id. Or it takes a list of them, and then returns a table of answers by id.
local function partition_question(name, work)
  return function(wanted)
    local by_id = {}
    for _, id in ipairs(type(wanted) == 'table' and wanted or { wanted }) do
      by_id[id] = ask(partition_of(id), name, work, id)
    end
    stop_for_answers()
    if type(wanted) == 'table' then return by_id end
    return by_id[wanted]
  end
end

-- scripts.py has every script that includes this library run through here.
local function run_on_shard(script) -- luacheck: ignore 211
  if not own_tag then return script() end
  local has_ended, result = pcall(script)
  if not has_ended and result ~= questions then error(result, 0) end
  return { questions, updates, has_ended and result or false }
end
