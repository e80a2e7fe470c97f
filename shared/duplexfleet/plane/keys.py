"""The name of every key and channel, for Python and for the Lua scripts."""

VERSION = 1

LAYOUT = {
    "workers": "workers",
    "worker": "worker:{}",
    "worker_leases": "worker:{}:leases",
    "worker_offers": "worker:{}:offers",
    "worker_trials": "worker:{}:trials",
    "models": "models",
    "kinds": "kinds",
    "leases": "leases",
    "model_leases": "model:{}:leases",
    "limits": "limits",
    "lifted": "limits:lifted",
    "waiting": "waiting",
    "waiting_jobs": "waiting-jobs",
    "line": "line:{}",
    "line_blocked": "blocked:{}",
    "keys": "keys",
    "key_leases": "key:{}:leases",
    "key_connects": "key:{}:connects",
    "key_secrets": "key:{}:secrets",
    "secret": "secret:{}",
    "usage": "usage:{}",
    "meter": "meter:{}",
    "sessions": "sessions",
    "job_sessions": "job-sessions",
    "recordings": "recordings",
    "name": "name:{}",
    "session": "session:{}",
    "input": "session:{}:in",
    "output": "session:{}:out",
    "gateway_checkpoint": "session:{}:gateway",
    "worker_checkpoint": "session:{}:worker",
    "recording": "session:{}:recording",
    "doorbell": "doorbell:{}",
    "jobs": "jobs",
    "tenant_jobs": "tenant:{}:jobs",
    "job": "job:{}",
    "job_upload": "job:{}:upload",
    "job_result": "job:{}:result",
    "job_bytes": "job-bytes",
    "job_expiries": "job-expiries",
    "job_checks": "job-checks",
    "job_queues": "job-queues",
    "job_queue": "job-queue:{}",
    "chore": "chore:{}",
    "runner": "runner",
    "archiver": "archiver",
    "exported": "exported:{}",
}


class Keys:
    def __init__(self, prefix: str) -> None:
        self.prefix = f"{prefix}:v{VERSION}:"

    def __call__(self, kind: str, owner: str = "") -> str:
        return self.prefix + LAYOUT[kind].format(owner)


def lua_definitions() -> str:
    """The layout as Lua functions, such as `session_key(id)`. ARGV[1] is always the prefix."""
    lines = []
    for kind, template in LAYOUT.items():
        name = template.replace("{}", "' .. owner .. '")
        lines.append(f"local function {kind}_key(owner) return ARGV[1] .. '{name}' end\n")
    return "".join(lines)
