-- The pub/sub commands. On a cluster, where a script declares a key, they are the sharded ones: a
-- plain PUBLISH would go to every node.

local is_cluster = #KEYS > 0
local PUBLISH, SUBSCRIBE, NUMSUB = 'PUBLISH', 'SUBSCRIBE', 'NUMSUB'
if is_cluster then PUBLISH, SUBSCRIBE, NUMSUB = 'SPUBLISH', 'SSUBSCRIBE', 'SHARDNUMSUB' end
