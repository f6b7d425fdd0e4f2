"""Takes keys out of text. A key is 16 random bytes, so whatever looks like binary data goes, however it is printed."""

import re

_BYTE = r"(?:0x[0-9a-f]{1,2}|[0-9a-f]{2}|\d{1,3})"
_BINARY = re.compile(
    "|".join(
        [
            r"(?<!\S)(?=\S*\\x)\S.*\\x.*\\x\S*",  # a quoted string with escapes
            r"(?<![\w.])(?:0x)?[0-9a-fA-F]{14,}|(?<![0-9a-fA-F])[0-9a-fA-F]{24,}",  # hex
            r"(?<=\()\{*0x[0-9a-fx{}, ?_.]*(?=\))",  # the arguments in a Go stack
            rf"\b{_BYTE}(?:,?\s+{_BYTE}\b){{7,}}(?: +\|.*\|)?",  # a list of bytes, or a line of a hex dump
            r"TVJES[\w+/=.-]*",  # a handle in base64, which is what a token is
            r"(?<![\w+-])(?=[\w+-]*\d)(?=[\w+-]*[A-Z])[\w+-]{100,}",  # anything else that is long and in base64
        ]
    )
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_LONGEST_LINE = 1000


def redact(text: str) -> str:
    text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return _BINARY.sub("[removed]", "\n".join(line[:_LONGEST_LINE] for line in text.split("\n")))
