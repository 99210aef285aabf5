from testkit.webhooks import hooked, receiver  # noqa: F401
