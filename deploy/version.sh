#!/bin/sh
# Prints the project's one version number.
sed -n 's/^__version__ = "\(.*\)"$/\1/p' "$(dirname "$0")/../exporter/nccl_exporter/__init__.py"
