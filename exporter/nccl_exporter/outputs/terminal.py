"""Standard output for a command whose exit status is its verdict."""

import os
import sys


def print_report(text: str) -> None:
    try:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has what it wanted; this keeps the exit from trying again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
