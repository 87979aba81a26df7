# From the repository's root: docker build -f deploy/Dockerfile -t brokerscope .
# For capture = "wire", add --target wire.
# testbed/check-image follows these steps outside a container, so RUN uses relative paths.

# It has the make, Perl and C++ compiler that the Kafka client and its OpenSSL need.
FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock schema.sql LICENSE ./
COPY .cargo .cargo
COPY migrations migrations
COPY src src
RUN cargo build --release --locked --features vendored-openssl
COPY deploy/stage-root ./
RUN ./stage-root target/release/brokerscope root && mkdir -p data

FROM scratch AS plain
LABEL org.opencontainers.image.title=brokerscope org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /build/root /
COPY --from=build /build/LICENSE /usr/share/doc/brokerscope/
COPY --from=build --chown=65532:65532 /build/data /data
ENV PATH=/usr/local/bin
ENV BROKERSCOPE_AGENT_LISTEN=0.0.0.0:7420
# The volume is the only place that can be written, also for a large sort.
ENV SQLITE_TMPDIR=/data
USER 65532:65532
WORKDIR /data
VOLUME /data
EXPOSE 7420 7946/tcp 7946/udp
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["brokerscope", "health"]
ENTRYPOINT ["brokerscope"]
CMD ["run", "--quiet"]

FROM debian:bookworm-slim AS capable
RUN command -v setcap || { apt-get update && apt-get install -y --no-install-recommends libcap2-bin; }
COPY --from=build /build/root/usr/local/bin/brokerscope /capable/
# With +ep, no command would start in a container that lacks NET_RAW.
RUN setcap cap_net_raw+p capable/brokerscope

# This needs BuildKit, as Docker's legacy builder drops a file capability at COPY.
FROM plain AS wire
COPY --from=capable /capable/brokerscope /usr/local/bin/

# The last stage is the default target.
FROM plain
