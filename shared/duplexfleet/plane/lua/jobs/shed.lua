-- Give back the room of a result that is only partly stored.

local id, holder = unpack(ARGV, 2)
local job = held_job(id, holder)

if job then drop(id, job, 'result') end
