"""The worker runtime and the models that it serves. Plug-ins import `duplexfleet_workers.api`."""
