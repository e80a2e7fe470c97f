#!lua flags=allow-oom
-- Takes API keys from another fleet, as pairs of an id and a record. A key's record only ever changes
-- by its revocation, so the revoked one wins. Returns {keys that were new, keys that were revoked}.

--#include keys: api_keys_key

local function is_revoked(record) return cjson.decode(record).revoked_at end

local added, revoked = 0, 0
for i = 2, #ARGV, 2 do
  local key_id, record = ARGV[i], ARGV[i + 1]
  if redis.call('HSETNX', api_keys_key(), key_id, record) == 1 then
    added = added + 1
  elseif is_revoked(record) and not is_revoked(redis.call('HGET', api_keys_key(), key_id)) then
    redis.call('HSET', api_keys_key(), key_id, record)
    revoked = revoked + 1
  end
end
return { added, revoked }
