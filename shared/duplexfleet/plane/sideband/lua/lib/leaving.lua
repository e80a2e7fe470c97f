--#include keys: sideband_key, sidebands_key
--#include sideband/calls: OTHER_END, wake_end
--#include sideband/ends: WRITTEN_BY, presence_of

-- Closes one end of a sideband with `packed_error`, which is empty for a normal ending. What it has
-- written stays for the other end to read. The last to leave deletes the keys, and frees the place.
local function leave_sideband(id, sideband, which, packed_error)
  local other = OTHER_END[which]
  redis.call('DEL', WRITTEN_BY[other](sideband))
  if presence_of(id, sideband, other) == 'present' then
    redis.call('HSETNX', sideband_key(sideband), which .. '_closed', packed_error)
    wake_end(sideband, other)
  else
    redis.call('DEL', sideband_key(sideband), WRITTEN_BY[which](sideband))
    redis.call('ZREM', sidebands_key(id), sideband)
  end
end
