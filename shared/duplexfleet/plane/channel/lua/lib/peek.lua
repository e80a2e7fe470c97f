--#include redis/shards: partition_question
--#include channel/session: read_session

-- `read_session`, for a script that runs on control.
local peek_session = partition_question('peek_session', read_session)
