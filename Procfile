redis: redis-server --bind 127.0.0.1 --port ${REDIS_PORT:-6390} --save "" --loglevel warning
gateway: duplexfleet gateway --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
vision: duplexfleet worker vision --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
voice: duplexfleet worker voice --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
echo: duplexfleet worker echo --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
