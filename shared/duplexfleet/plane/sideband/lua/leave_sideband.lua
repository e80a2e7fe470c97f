#!lua flags=allow-oom
-- Closes one end of a sideband.

--#include redis/notifications: publish
--#include sideband/leaving: leave_sideband

leave_sideband(unpack(ARGV, 2))
publish()
