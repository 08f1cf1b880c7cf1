"""Whose fault it was. Anything not listed here is a bug, and stops the program."""


class InputError(Exception):
    """What the user gave cannot be used. The message names the cause and the place."""


class RefusedError(InputError):
    """A record or bundle breaks a rule. Quarantine it whole, then move past it."""

    def __init__(self, reason: str, where: str, rule: str) -> None:
        super().__init__(f"{where}: {rule}" if where else rule)
        self.reason = reason  # A stable code: tests, metrics and the CLI match on it.
        self.where = where  # A path such as items[3].package.name, never the value.
        self.rule = rule


class UnavailableError(Exception):
    """A service did not answer. A write may or may not have landed, so send it again."""

    def __init__(self, service: str, cause: object) -> None:
        super().__init__(f"cannot reach {service}: {cause}")
        self.service = service


class SetupError(Exception):
    """A service is not set up as we need it (password, topic, schema). Retrying will not help."""


class SettingsError(Exception):
    """A setting is missing or malformed. The message never repeats a URL, which may hold a password."""
