-- The streams of a sideband's ends, and whether an end is still there.

--#include keys: sideband_input_key, sideband_key, sideband_output_key
--#include redis/clock: is_future
--#include channel/session: is_present, read_session

local WRITTEN_BY = { call = sideband_output_key, socket = sideband_input_key }

-- Returns 'present', 'closed' or 'missing'. An end's own lease is long enough to outlast an outage of
-- Redis, so the death of the call's gateway shows sooner in the session's.
local function presence_of(id, sideband, which)
  local closed, lease_until = unpack(redis.call('HMGET', sideband_key(sideband), which .. '_closed', which .. '_until'))
  if closed then return 'closed' end
  local is_there = is_future(lease_until) and (which == 'socket' or is_present(read_session(id), 'gateway'))
  return is_there and 'present' or 'missing'
end
