# From the repository's root:
#   docker build -f deploy/Dockerfile -t pgpin .
# scripts/release builds the same image with no daemon and no registry. docs/install.md says how to run it.
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --features vendored-openssl --no-track --path . --root /out

FROM ${BASE}
# For sslrootcert=system.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/ /usr/local/
COPY deploy/entrypoint /usr/local/bin/pgpin-entrypoint
LABEL org.opencontainers.image.title=pgpin org.opencontainers.image.licenses=MIT
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER 65532:65532
EXPOSE 6432 9930
ENTRYPOINT ["pgpin-entrypoint"]
