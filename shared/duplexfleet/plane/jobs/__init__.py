"""Jobs in Redis: what they ask for, what they hold, and the queues in which they wait."""
