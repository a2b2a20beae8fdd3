# One daemon in RL mode on one GPU:
#
#   mkdir -m 700 ~/.lockstep && (umask 022 && openssl rand -hex 32 >~/.lockstep/admin-key)
#   ADMIN_KEY_FILE=~/.lockstep/admin-key MODEL_DIR=/path/to/checkpoint \
#     docker compose -f deploy/compose.yaml up
name: lockstep

services:
  lockstepd:
    image: lockstep:cuda
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      FD_ENABLE_RL: ${FD_ENABLE_RL:-1}
      LOCKSTEP_DEVICE: cuda # auto would take the CPU, whose bits differ, if it saw no GPU
      LOCKSTEP_DRAIN_SECONDS: "60"
      # The image listens on every address, where weight updates are off without this key.
      LOCKSTEP_ADMIN_KEY_FILE: /run/secrets/admin-key
    secrets: [admin-key]
    volumes:
      - type: bind
        source: ${MODEL_DIR:?set it to the absolute path of a checkpoint folder}
        target: /model
        read_only: true
    # Loopback only, since no API key is set.
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8080:8080
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    stop_grace_period: 75s # the drain, then up to 5 s to close connections
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

secrets:
  # It is mounted with its own mode, so the container's user, 10001, must be able to read it.
  admin-key:
    file: ${ADMIN_KEY_FILE:?set it to the absolute path of a file that holds the key for weight updates}
