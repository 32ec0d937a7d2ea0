"""Replaces e-mail and IP addresses with ones that are reserved for examples."""

import ipaddress
import re

# Each starts only at the start of a run and is bounded, so that no text takes quadratic time.
EMAIL = re.compile(r"(?<![\w.+%-])[\w.+%-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24}(?![A-Za-z0-9])")
IPV4 = re.compile(r"(?<![A-Za-z0-9_])(?<!\d\.)\d{1,3}(?:\.\d{1,3}){3}(?![A-Za-z0-9_]|\.\d)")
# With at least three colons, which spares a slice such as a[1::2].
IPV6 = re.compile(r"(?<![\w:])(?:[0-9A-Fa-f]{0,4}:){3,7}[0-9A-Fa-f]{1,4}(?![\w:])")
EXAMPLES = {4: "192.0.2.1", 6: "2001:db8::1"}


def mask_address(found: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(found[0])
    except ValueError:
        return found[0]
    return found[0] if address.is_loopback or address.is_unspecified else EXAMPLES[address.version]


def mask(text: str) -> str:
    if "@" in text:
        text = EMAIL.sub("email@example.com", text)
    return IPV6.sub(mask_address, IPV4.sub(mask_address, text))
