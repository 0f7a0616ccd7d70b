"""Prints a token for this node. Where Slurm has a key, every machine of the cluster gets the same one."""

import hmac
import secrets
import sys
from pathlib import Path

KEYS = Path("/etc/slurm/slurm.key"), Path("/etc/munge/munge.key")

key = next((path.read_bytes() for path in KEYS if path.is_file()), None)
if not key:
    print("No Slurm key is here, so /etc/nccl-exporter/token is new. Give your other nodes this file.", file=sys.stderr)
# The token tells nothing of the key.
print(hmac.new(key, b"nccl-exporter token", "sha256").hexdigest() if key else secrets.token_hex(32))
