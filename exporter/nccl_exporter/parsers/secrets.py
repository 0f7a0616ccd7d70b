"""Masks what may be a credential in an exception's text, since reports get pasted into chats and tickets."""

import re

from nccl_exporter.text import printable

_SECRET = re.compile(
    r"""(?x)
    (?P<keep>(?i:key|token|secret|passw|credential|auth|signature|bearer)[\w-]{0,40}["']?(?:\ ?[=:]\ ?|\ (?=\S*\d)))\S.*
    | (?P<keep2>\b[A-Z][A-Z0-9_]{2,60}=|://(?=\S{1,200}@)|\?(?=\w{1,40}=))\S+
    | \b(?=[\w+-]*\d)(?=[\w+-]*[A-Za-z])[\w+-]{20,}
    """
)


def without_secrets(message: str) -> str:
    return printable(_SECRET.sub(lambda found: f"{found['keep'] or found['keep2'] or ''}***", message), 160)
