"""What a second tenant runs, and what it must not find."""

IN_A_STACK = "distributed_c10d.py"
# Prints the status and the text of each URL that it is given.
READ_ALL = """
import json, sys, urllib.error, urllib.request
def read(url):
    try:
        return 200, urllib.request.urlopen(url, b"{}" if url.endswith("webhook") else None).read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
print(json.dumps({url: read(url) for url in sys.argv[1:]}))
"""
