#!/bin/sh
# Builds a release's wheel, chart and manifest into FOLDER. The last two name the image IMAGE:VERSION.
# Usage: package.sh TAG IMAGE FOLDER. It needs helm, and a Python with `build`; HELM and PYTHON may name them.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
helm=${HELM:-$(command -v helm || echo "$here/../.tools/bin/helm")}

fail() {
    echo "package.sh: $1" >&2
    exit 1
}

[ $# = 3 ] || fail "usage: package.sh TAG IMAGE FOLDER"
tag=$1 image=$2 folder=$3
version=$("$here/version.sh")
[ "$tag" = "v$version" ] || fail "the tag is $tag, but the version is $version, so it must be v$version"
for line in "helm/nccl-exporter/Chart.yaml:version: " "helm/nccl-exporter/Chart.yaml:appVersion: " \
    "kubernetes/nccl-exporter.yaml:localhost/nccl-exporter:"; do
    grep -q -- "${line#*:}$version\$" "$here/${line%%:*}" || fail "${line%%:*} is not at $version: run make generate"
done
grep -q "^## $version\$" "$here/../docs/upgrading.md" || fail "docs/upgrading.md has no section for $version"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$folder"
"${PYTHON:-python3}" -m build --wheel --outdir "$folder" "$here/.."
cp -RL "$here/helm/nccl-exporter" "$scratch"
sed -i "s|repository: localhost/nccl-exporter\$|repository: $image|" "$scratch/nccl-exporter/values.yaml"
"$helm" package "$scratch/nccl-exporter" --destination "$folder"
sed -e 's|Replace localhost/nccl-exporter with your image. ||' -e "s|localhost/nccl-exporter:|$image:|" \
    "$here/kubernetes/nccl-exporter.yaml" >"$folder/nccl-exporter-$version.yaml"
