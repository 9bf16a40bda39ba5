# From the repository's root:
#   docker build -f deploy/Dockerfile -t pgpin:0.1.0 .
#   docker run --stop-timeout 45 -p 127.0.0.1:6432:6432 -v ./pgpin.toml:/etc/pgpin/pgpin.toml:ro pgpin:0.1.0
# Docker's own stop timeout, 10 s, is shorter than pgpin's drain.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out

FROM debian:bookworm-slim
# For sslrootcert=system.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/pgpin /usr/local/bin/
USER 65532:65532
EXPOSE 6432 9930
ENTRYPOINT ["pgpin"]
CMD ["/etc/pgpin/pgpin.toml", "--listen", "*:6432"]
