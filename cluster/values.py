"""Checks of what users give for a deployment. Each returns the value or raises ValueError."""

import ipaddress
import re
from collections.abc import Callable
from pathlib import Path

from raytrain.errors import quote

MAX_CHARACTERS = 1000


def text(value: str) -> str:
    if not value or len(value) > MAX_CHARACTERS or not value.isprintable():
        raise ValueError(f"expected one line of 1 to {MAX_CHARACTERS:,} printable characters")
    return value


def shaped(pattern: str, example: str) -> Callable[[str], str]:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, text(value), re.ASCII):
            raise ValueError(f"expected {example}, and got {quote(value)}")
        return value

    return check


# The strictest of the rules for a Kubernetes service, a Compose project and a run.
name = shaped(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", "at most 40 of a-z, 0-9 and -, a letter first")
word = shaped(r"\w[\w.,+=@-]*", "a name of letters, digits and . , + = @ _ -")
image = shaped(r"\w[\w./:-]*(@sha256:[0-9a-f]{64})?", "an image like example.com/raytrain:1")
claim = shaped(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "the name of a PersistentVolumeClaim")
region = shaped(r"[a-z]+(-[a-z]+)+-\d", "a region like eu-west-1")
instance = shaped(r"[a-z0-9-]+\.[a-z0-9-]+", "an instance type like g6.xlarge")
ami = shaped(r"ami-[0-9a-f]{8,17}", "an id like ami-0123456789abcdef0")
security_group = shaped(r"sg-[0-9a-f]{8,17}", "an id like sg-0123456789abcdef0")


def url(value: str, *schemes: str) -> str:
    """The messages leave the value out, because it may hold a password."""
    scheme, _, rest = text(value).partition("://")
    if scheme not in schemes or not re.match(r"[\w\[]", rest):
        raise ValueError(f"expected a URL that starts with {':// or '.join(schemes)}://")
    # A password may have a slash in it, which hides it from a URL parser.
    if re.match(r"[^/]*@|[^/]*:(?!\d+/).*@", rest) or "?" in rest:
        raise ValueError("give the URL without a user, password or query: it is written to a file")
    return value


def web_url(value: str) -> str:
    return url(value, "http", "https")


def s3_url(value: str) -> str:
    return url(value, "s3")


def storage(value: str) -> str:
    """An S3 URL, or a folder as the nodes see it."""
    if "://" in value:
        return s3_url(value)
    if not Path(text(value)).is_absolute():
        raise ValueError(f"expected an s3:// URL or an absolute path, and got {quote(value)}")
    return value


def private_address(value: str) -> str:
    try:
        address = ipaddress.IPv4Address(value)
    except ValueError:
        raise ValueError(f"expected an IPv4 address, and got {quote(value)}") from None
    if address.is_global or address.is_unspecified or address.is_multicast:
        raise ValueError(f"{value} would open the port to the world: give a private address")
    return value
