# An image with mcpwarden, and with `npx` and `uvx` for its servers. It installs the .deb, so build that first:
#
#   deploy/packages/build
#   podman build --tag mcpwarden .
#
# BASE may be any image of Debian 12 or later.
ARG BASE=docker.io/library/debian:stable-slim
FROM $BASE

# Set this to nothing for an image that holds only mcpwarden.
ARG RUNTIMES="npm python3-pip"
COPY target/packages/*.deb /tmp/
RUN set -e; \
    dpkg --install /tmp/*.deb; \
    if [ -n "$RUNTIMES" ]; then \
      apt-get update; \
      apt-get install --yes --no-install-recommends ca-certificates $RUNTIMES; \
      if command -v pip3; then pip3 install --no-cache-dir --break-system-packages uv; fi; \
    fi; \
    rm -rf /tmp/*.deb /var/lib/apt/lists/*; \
    usermod --uid 7433 mcpwarden; \
    groupmod --gid 7433 mcpwarden; \
    install -d -o mcpwarden -g mcpwarden /var/lib/mcpwarden /etc/mcpwarden

# Kubernetes can check that an account is not root only if it is given by number.
USER 7433:7433
ENV HOME=/var/lib/mcpwarden MCPWARDEN_CONFIG=/etc/mcpwarden/config.toml MCPWARDEN_STATE_DIR=/var/lib/mcpwarden/state
WORKDIR /var/lib/mcpwarden
ENTRYPOINT ["mcpwarden"]
CMD ["serve"]
