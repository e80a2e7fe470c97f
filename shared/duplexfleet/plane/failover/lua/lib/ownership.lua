--#include keys: session_key
--#include constants: CHANGED, TAKEOVERS_FIELD
--#include redis/clock: now_ms
--#include redis/expiring_sets: KEY_TTL_MS
--#include redis/notifications: notify
--#include channel/expiry: expire_session_in
--#include channel/session: number_in
--#include channel/sides: CHECKPOINT_KEY, PEER

-- Every sync reads the whole hash, so it keeps only a few.
local MAX_TAKEOVERS = 8

-- Adds a `Takeover` to the session's list, for `tail` to show. `began_at` is nil if it is not known.
local function note_takeover(id, session, side, process, cause, began_at)
  local takeovers = cjson.decode(session[TAKEOVERS_FIELD] or '[]')
  table.insert(takeovers, { at_ms = now_ms, cause = cause, source = session[side] or '', target = process,
    duration_ms = began_at and math.max(now_ms - began_at, 0) })
  if #takeovers > MAX_TAKEOVERS then table.remove(takeovers, 1) end
  redis.call('HSET', session_key(id), TAKEOVERS_FIELD, cjson.encode(takeovers))
end

-- Makes `process` the owner of one side. From here on Redis refuses the former owner's writes.
local function transfer_side(id, session, side, process, fence, lease_until)
  -- The former owner may have stored some slices of a checkpoint that it never committed. They are
  -- deleted, because the new owner's next commit checks how many fields the hash has.
  local key, generation = CHECKPOINT_KEY[side](id), number_in(session, side .. '_generation')
  for _, field in ipairs(redis.call('HKEYS', key)) do
    if tonumber(field:match('^%d+')) > generation then redis.call('HDEL', key, field) end
  end
  redis.call('HSET', session_key(id), side, process, side .. '_fence', fence, side .. '_until', lease_until)
  expire_session_in(id, KEY_TTL_MS)
  notify(session[side], CHANGED, id, 0)
  notify(session[PEER[side]], CHANGED, id, 0)
end
