"""The link that signs in. Commands print it, and should not load the server for that."""

SIGN_IN = "/sign-in"


def sign_in_link(address: str, secret: str) -> str:
    return f"{address}{SIGN_IN}?token={secret}"
