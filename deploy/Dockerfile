# The image of every service and of the CLI. Its context is the checkout. See docs/reference/compose.md.

# Debian 12, with Node.js 20.19 or newer on PATH.
ARG BASE_IMAGE=node:20.20.2-bookworm-slim

FROM ${BASE_IMAGE} AS runtime
COPY deploy/docker/packages.txt /tmp/
# A base that has the packages needs no network.
RUN packages=$(grep -v '^#' /tmp/packages.txt) \
  && { dpkg --status $packages >/dev/null 2>&1 || { apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages; }; } \
  && rm -rf /var/lib/apt/lists/* /tmp/packages.txt \
  && ln -s /opt/offshoot/bin/offshoot.js /usr/local/bin/offshoot
WORKDIR /opt/offshoot
ENTRYPOINT []
CMD ["offshoot", "--help"]

# Takes what the checkout has built already: deploy/docker/stage.ts gathers it.
FROM runtime AS prebuilt
COPY target/image /opt/offshoot

FROM runtime AS build
WORKDIR /src
COPY . .
# The image may run on another machine, so it gets Firecracker whatever this CPU can do.
RUN npm run setup -- --firecracker && npx tsx deploy/docker/stage.ts

FROM runtime AS source
COPY --from=build /src/target/image /opt/offshoot
