model: some-model
mcp_servers:
  # Shared by the two below.
  files: &files
    command: files-server
    args:
    - --root
    - /srv   # read-only
    - no
    env:
      KEY: ${env:FILES_KEY}

    timeout: 180  # seconds
    tools:
      exclude: [remove]
  archive:
    <<: *files
    args: [--root, /archive]
  "clock": {url: "http://127.0.0.1:9/clock", connect_timeout: 5}

memory:
  enabled: true
