"""Values of `format` that pydantic and zod write and llguidance lacks, as patterns."""

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_UUID = f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$"


def _base64(digit: str) -> str:
    """The last digit's spare bits are zero, as strict decoders demand."""
    ending = f"{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]="
    return f"^(?:{digit}{{4}})*(?:{ending})?$"


def _uuid(version: int) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"


FORMAT_PATTERNS = {
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "guid": _UUID,
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "ipv4interface": f"^{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?$",
    "fraction": r"^-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?$",
}
FORMAT_UNIONS = {"ipvanyaddress": ("ipv4", "ipv6")}
# llguidance knows these as values, but a key can be bound only by a pattern.
KEY_PATTERNS = FORMAT_PATTERNS | {
    "uuid": _UUID,
    "ipv4": f"^{_IPV4}$",
    "date": "^[0-9]{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])$",
}
