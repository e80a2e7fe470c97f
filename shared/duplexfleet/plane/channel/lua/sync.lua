#!lua flags=allow-oom
-- Renews one process's leases, as an owner or as a successor, and records which of the peer's entries
-- it is done with. A session is given as the six fields of a `LeaseClaim`. Its answer is the five
-- fields of a `PeerReport`, or {} if the lease has lapsed, has passed to another process, or Redis
-- has lost writes that it had confirmed.
--
-- It also renews their slots or reservations for `capacity_ms`, unless that is 0.

--#include keys: session_key
--#include constants: CHECKPOINT_WROTE_SUFFIX, DONE, DONE_SUFFIX, SUCCESSOR_FIELD, TERMINATION_FIELD
--#include redis/clock: is_future, now_ms
--#include redis/expiring_sets: KEY_TTL_MS
--#include redis/notifications: notify, publish
--#include redis/pubsub: is_cluster
--#include channel/expiry: expire_session_in
--#include channel/session: has_left, has_role, is_present, number_in, read_session
--#include channel/sides: CLOSED_BY_SIDE, HISTORY_ENTRIES, PEER, STREAM_KEY
--#include admission/renewal: keep_reservations, keep_slot
--#include admission/reservations: terms_of

local side, process, lease_ms = unpack(ARGV, 2, 4)
local capacity_ms, peer = tonumber(ARGV[5]), PEER[side]
local lease_until = now_ms + lease_ms
-- A peer of an older release extends the session's keys when half of their time is left, and leaves
-- out the turns, which it does not know. By extending them earlier, this side always comes first.
local EXTEND_BELOW_MS = KEY_TTL_MS * 2 / 3

-- Entries that the peer wrote after its checkpoint stay even when they have been read, because the
-- peer's successor needs them to learn what was already sent.
local function trim_peer_stream(id, session, done_seq)
  local needless_seq = math.min(done_seq, tonumber(session[peer .. CHECKPOINT_WROTE_SUFFIX]) or done_seq)
  redis.call('XTRIM', STREAM_KEY[peer](id), 'MINID', math.max(needless_seq - HISTORY_ENTRIES + 1, 0))
end

local function has_lost_writes(session, stored_seq, stored_generation, peer_fence)
  return number_in(session, side .. '_wrote') < stored_seq
    or number_in(session, side .. '_generation') < stored_generation
    or number_in(session, peer .. '_fence') < peer_fence
end

-- Returns false if a gateway's reservations have lapsed and others have filled a limit since.
local function renew_capacity(id, session)
  if capacity_ms == 0 then return true end
  if side == 'worker' then
    -- A live gateway renews the reservations itself. On a cluster, its next renewal may be far off.
    local keeps_reservations = is_cluster or not is_future(session.gateway_until)
    return keep_slot(process, id, keeps_reservations and terms_of(session), capacity_ms)
  end
  return session.worker_until == CLOSED_BY_SIDE or keep_reservations(id, terms_of(session), capacity_ms)
end

local function report_on_peer(session)
  local presence = session[peer .. '_until'] == CLOSED_BY_SIDE and 'closed'
    or is_present(session, peer) and 'present' or has_left(session, peer) and 'left' or 'missing'
  return { presence, number_in(session, peer .. '_wrote'), number_in(session, peer .. DONE_SUFFIX),
    number_in(session, peer .. '_fence'), session[TERMINATION_FIELD] or '' }
end

-- Returns the side if this process owns it, SUCCESSOR_FIELD if it is the next owner, and otherwise nil.
local function role_in(session, fence)
  if has_role(session, side, process, fence) then return side end
  if has_role(session, SUCCESSOR_FIELD, process, fence) then return SUCCESSOR_FIELD end
end

local function sync(id, fence, done_seq, stored_seq, stored_generation, peer_fence)
  local session = read_session(id)
  local role = role_in(session, fence)
  if not role or not is_future(session[role .. '_until']) then return {} end
  if role == SUCCESSOR_FIELD then
    if session.worker_until == CLOSED_BY_SIDE or session.gateway_until == CLOSED_BY_SIDE then return {} end
  elseif has_lost_writes(session, stored_seq, stored_generation, peer_fence) then
    return {}
  end
  if not renew_capacity(id, session) then return {} end

  redis.call('HSET', session_key(id), role .. '_until', lease_until)
  if role == side and done_seq > number_in(session, side .. DONE_SUFFIX) then
    redis.call('HSET', session_key(id), side .. DONE_SUFFIX, done_seq)
    trim_peer_stream(id, session, done_seq)
    notify(session[peer], DONE, id, done_seq)
  end
  -- A cluster's control can lose the session's name together with its reservations, while the session
  -- itself goes on. So whatever renews the reservations writes the name again too.
  local should_index = is_cluster and side == 'gateway' and capacity_ms > 0
  if should_index or session.kept_until - now_ms < EXTEND_BELOW_MS then expire_session_in(id, KEY_TTL_MS) end
  return report_on_peer(session)
end

local reports = {}
for i = 6, #ARGV, 6 do
  reports[#reports + 1] = sync(ARGV[i], ARGV[i + 1],
    tonumber(ARGV[i + 2]), tonumber(ARGV[i + 3]), tonumber(ARGV[i + 4]), tonumber(ARGV[i + 5]))
end
publish()
return reports
