redis: redis-server --bind 127.0.0.1 --port ${REDIS_PORT:-6390} --requirepass "${DUPLEXFLEET_REDIS_PASSWORD:-}" --save "" --loglevel warning
gateway: duplexfleet gateway --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
jobs: duplexfleet jobs --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
voice: duplexfleet worker voice --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
vision: duplexfleet worker vision --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
lockstep: duplexfleet worker lockstep --model ${LOCKSTEP_MODEL:-random-tiny} --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
video: duplexfleet worker video --model ${VIDEO_MODEL:-preview} --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
echo: duplexfleet worker echo --redis-url redis://127.0.0.1:${REDIS_PORT:-6390}
