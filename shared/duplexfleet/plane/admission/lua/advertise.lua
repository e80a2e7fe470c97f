#!lua flags=allow-oom
-- Lists a worker for one more lease period, and returns its offers as
-- {session, fence, whether as a successor, tenant, whether a job}. An offer is returned again and
-- again until the worker says that it has accepted it, by giving its session and its fence among
-- the last arguments.

--#include keys: fleet_reservations_key, group_key, groups_key, job_sessions_key, kinds_key
--#include keys: model_reservations_key, models_key, recordings_key, sessions_key, worker_key
--#include keys: worker_offers_key, worker_slots_key, workers_key
--#include constants: SUCCESSOR_FENCE_FIELD, SUCCESSOR_FIELD, SUCCESSOR_UNTIL_FIELD
--#include redis/clock: is_future, now_ms
--#include redis/expiring_sets: KEY_TTL_MS, count_unexpired, remove_expired, renew_member
--#include redis/pubsub: is_cluster
--#include channel/peek: peek_session
--#include channel/session: table_from

local worker_id, lease_ms, kind, model, slots, accepting, details, aliases, owned_sessions = unpack(ARGV, 2, 10)
local recovery_slots, degraded, accepted_fences = ARGV[11], ARGV[12], table_from(ARGV, 13)
local REMEMBER_MODEL_MS = 7 * 86400000 -- A pool that scales to zero may stay there for days.
local CLEAN_UP_EVERY_MS = 250
local own_key, slots_key, offers_key = worker_key(worker_id), worker_slots_key(worker_id), worker_offers_key(worker_id)
-- groups.lua finds a group by the names in this, each of which follows a space.
local group = table.concat({ slots, recovery_slots, degraded, kind, model, aliases }, ' ')
local last_group = is_cluster and redis.call('HGET', own_key, 'group')

-- After Redis has lost its data, a worker stays unlisted until it has reacquired its sessions.
-- Otherwise their slots would look free, and be given to new callers.
local function redis_lacks_its_sessions()
  return not last_group and redis.call('EXISTS', own_key) == 0
    and count_unexpired(slots_key) < tonumber(owned_sessions)
end

-- The set's life is extended with the clean-up below, but a new set must get one now.
local function set_score(key, score)
  if redis.call('ZADD', key, score, worker_id) == 1 then redis.call('PEXPIRE', key, KEY_TTL_MS) end
end

local function register()
  redis.call('HSET', own_key, 'kind', kind, 'model', model, 'slots', slots,
    'recovery_slots', recovery_slots, 'lease_ms', lease_ms, 'accepting', accepting, 'details', details,
    'aliases', aliases, 'degraded', degraded)
  redis.call('PEXPIRE', own_key, lease_ms)
  set_score(workers_key(), now_ms + lease_ms)
  remove_expired(slots_key)
  redis.call('PEXPIRE', slots_key, KEY_TTL_MS)
end

local function join_group()
  if last_group ~= group then
    if last_group then redis.call('ZREM', group_key(last_group), worker_id) end
    redis.call('HSET', own_key, 'group', group)
  end
  if accepting == '1' then
    set_score(group_key(group), redis.call('ZCARD', slots_key))
  else
    redis.call('ZREM', group_key(group), worker_id)
  end
end

-- Renews the group's listing, and returns true, unless one of its workers has only just done so.
-- All that follows from that is the same for each of them, and there may be thousands.
local function renew_group()
  local expiry_ms = now_ms + KEY_TTL_MS
  if (tonumber(redis.call('ZSCORE', groups_key(), group)) or 0) > expiry_ms - CLEAN_UP_EVERY_MS then return false end
  remove_expired(groups_key())
  renew_member(groups_key(), group, expiry_ms)
  redis.call('PEXPIRE', group_key(group), KEY_TTL_MS)
  return true
end

-- Model names outlive their workers, so that admission can tell a model whose workers are down from
-- a misspelt name.
local function remember_model_names()
  local names = { kind, model }
  for alias in aliases:gmatch('%S+') do names[#names + 1] = alias end
  for _, name in ipairs(names) do
    redis.call('ZADD', models_key(), now_ms + REMEMBER_MODEL_MS, name)
    redis.call('HSET', kinds_key(), name, kind)
  end
  for _, name in ipairs(redis.call('ZRANGE', models_key(), '-inf', now_ms, 'BYSCORE')) do
    redis.call('HDEL', kinds_key(), name)
  end
  redis.call('PEXPIRE', models_key(), REMEMBER_MODEL_MS)
  redis.call('PEXPIRE', kinds_key(), REMEMBER_MODEL_MS)
end

-- The fleet has no process for clean-up, so advertisements remove what has expired.
local function prune_sets()
  for _, key in ipairs({ models_key(), sessions_key(), job_sessions_key(), recordings_key() }) do
    remove_expired(key)
  end
  for _, key in ipairs({ workers_key(), fleet_reservations_key(), model_reservations_key(model) }) do
    remove_expired(key)
    redis.call('PEXPIRE', key, KEY_TTL_MS)
  end
end

-- A worker that has failed as a session's successor can be chosen again at once, under a higher
-- fence. Its acceptance of the first offer may arrive after that, and must not remove the second.
local function open_offers()
  if redis.call('EXISTS', offers_key) == 0 then return {} end
  remove_expired(offers_key)
  redis.call('PEXPIRE', offers_key, KEY_TTL_MS)
  local offers, ids = {}, redis.call('ZRANGE', offers_key, 0, -1)
  local sessions = peek_session(ids)
  for _, id in ipairs(ids) do
    local session = sessions[id] or {}
    local is_successor = session[SUCCESSOR_FIELD] == worker_id and is_future(session[SUCCESSOR_UNTIL_FIELD])
    local fence = is_successor and session[SUCCESSOR_FENCE_FIELD]
      or session.worker == worker_id and session.worker_fence
    -- Without an answer from its partition, the offer may be a later one than was accepted.
    if sessions[id] and accepted_fences[id] and (not fence or tonumber(fence) <= tonumber(accepted_fences[id])) then
      redis.call('ZREM', offers_key, id)
    elseif fence then
      local tenant, is_job = session.tenant or '', session.is_job and 1 or 0
      offers[#offers + 1] = { id, tonumber(fence), is_successor and 1 or 0, tenant, is_job }
    end
  end
  return offers
end

if redis_lacks_its_sessions() then return {} end
register()
if is_cluster then join_group() end
if not is_cluster or renew_group() then
  remember_model_names()
  prune_sets()
end
return open_offers()
