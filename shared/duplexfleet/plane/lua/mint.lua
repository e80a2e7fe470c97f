-- Store a client secret, unless its key has too many. Returns when it expires, or 0.

local digest, secret, key, life_ms, max_secrets = unpack(ARGV, 2)
local issued = key_secrets_key(key)

redis.call('ZREMRANGEBYSCORE', issued, '-inf', now)
if not has_room(issued, digest, max_secrets) then return 0 end
list_until(issued, digest, now + life_ms)
redis.call('SET', secret_key(digest), secret, 'PXAT', now + life_ms)
return now + life_ms
