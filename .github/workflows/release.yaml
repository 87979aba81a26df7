# A tag such as v0.1.0 drafts a release. The images are pushed if the repository has the variable
# IMAGE_REGISTRY; docs/deployment.md lists the rest.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.IMAGE_REGISTRY }}
  REPOSITORY: ${{ vars.IMAGE_NAME || github.repository }}

jobs:
  build:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: x86_64 }
          - { runner: ubuntu-24.04-arm, arch: aarch64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build -f deploy/Dockerfile -t "brokerscope:$ARCH" .
      - run: docker build -f deploy/Dockerfile --target wire -t "brokerscope:wire-$ARCH" .
      - name: Check that the image runs, and has the tag's version
        run: test "$(docker run --rm --read-only "brokerscope:$ARCH" --version)" = "brokerscope ${GITHUB_REF_NAME#v}"
      - name: Check that the wire image's binary has its capability
        run: |
          container=$(docker run --detach --read-only --cap-drop ALL --cap-add NET_RAW --network none \
            -e BROKERSCOPE_BROKER_URLS=tcp://127.0.0.1 -e BROKERSCOPE_BROKER_CAPTURE=wire \
            -e BROKERSCOPE_TOKEN=check "brokerscope:wire-$ARCH")
          sleep 5
          docker logs "$container"
          docker exec "$container" brokerscope health
          docker rm --force "$container"
      - name: Pack the image's binary, with completions
        run: |
          name=brokerscope-${GITHUB_REF_NAME#v}-$ARCH-linux
          docker cp "$(docker create "brokerscope:$ARCH"):/usr/local/bin/brokerscope" binary
          deploy/stage-release binary "$name"
          tar -czf "$name.tar.gz" "$name"
          docker save --output "image-$ARCH.tar" "brokerscope:$ARCH" "brokerscope:wire-$ARCH"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: |
            brokerscope-*.tar.gz
            image-*.tar

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Push the images
        if: env.REGISTRY != ''
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          image=$REGISTRY/${REPOSITORY,,}:${GITHUB_REF_NAME#v}
          for arch in x86_64 aarch64; do
            docker load --input "image-$arch.tar"
            docker tag "brokerscope:$arch" "$image-$arch"
            docker push "$image-$arch"
            docker tag "brokerscope:wire-$arch" "$image-wire-$arch"
            docker push "$image-wire-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-x86_64" "$image-aarch64"
          docker buildx imagetools create --tag "$image-wire" "$image-wire-x86_64" "$image-wire-aarch64"
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum brokerscope-*.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes brokerscope-*.tar.gz SHA256SUMS
