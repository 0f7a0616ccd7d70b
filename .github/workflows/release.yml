name: release

# To release: set __version__ in exporter/nccl_exporter/__init__.py, run `make generate`, give the version its section in
# docs/upgrading.md, and push the tag vVERSION. It needs no secret. The image and the chart go to this repository's
# owner on ghcr.io, where a new package is private until its owner opens it. The files go to the GitHub release.
# For PyPI too, make this workflow a trusted publisher there, with the environment `pypi`, and set the repository's
# variable PUBLISH_TO_PYPI to `true`.
on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python3 -m pip install build
      - name: Check the tag, and build the wheel, the chart and the manifest
        run: deploy/package.sh "$GITHUB_REF_NAME" "ghcr.io/${GITHUB_REPOSITORY,,}" dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  test:
    needs: package
    permissions:
      contents: read
    uses: ./.github/workflows/test.yml

  registry:
    needs: [package, test]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: docker/setup-qemu-action@v3
        with:
          platforms: arm64
      - uses: docker/setup-buildx-action@v3
      - name: Build the image for each platform, and start it
        run: |
          for platform in linux/amd64 linux/arm64; do
            docker buildx build --platform "$platform" --file deploy/Dockerfile --tag candidate --load .
            test "$(docker run --rm --platform "$platform" candidate --version)" = "nccl-exporter ${GITHUB_REF_NAME#v}"
          done
      - name: Publish the image and the chart
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker buildx build --platform linux/amd64,linux/arm64 --file deploy/Dockerfile --push \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.version=${GITHUB_REF_NAME#v}" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --tag "ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}" .
          helm push dist/*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"

  github:
    needs: registry
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum -- *) >SHA256SUMS
          changes=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/docs/upgrading.md
          gh release create "$GITHUB_REF_NAME" dist/* SHA256SUMS --repo "$GITHUB_REPOSITORY" --verify-tag \
            --title "${GITHUB_REF_NAME#v}" --notes "[What is new, and how to upgrade]($changes)"

  pypi:
    needs: github
    if: vars.PUBLISH_TO_PYPI == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: all
      - run: mkdir dist && cp all/*.whl dist
      - uses: pypa/gh-action-pypi-publish@release/v1
