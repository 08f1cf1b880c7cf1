"""The Faust workers, publishing and quarantine: the only code that knows the broker."""
