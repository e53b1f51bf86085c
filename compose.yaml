# docker compose up        serves from the CPU
# docker compose up gpu    serves from vLLM on an NVIDIA GPU, and falls back on the CPU
name: strictserve

x-server: &server
  environment:
    STRICTSERVE_API_KEY: ${STRICTSERVE_API_KEY:?choose an API key and export it}
    HF_TOKEN:
  ports: ["127.0.0.1:8000:8000"]
  volumes:
    - data:/data
    - ./models.yaml:/etc/strictserve/models.yaml:ro
  init: true
  read_only: true
  tmpfs: ["/tmp:exec"] # vLLM compiles kernels there, and loads them
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 620s # past limits.drain_seconds; it stops as soon as it is idle
  restart: unless-stopped

services:
  cpu:
    <<: *server
    image: strictserve-cpu:0.3.0
    build: {dockerfile: Dockerfile.cpu}

  gpu:
    <<: *server
    profiles: [gpu]
    image: strictserve-gpu:0.3.0
    build: {dockerfile: Dockerfile.gpu}
    shm_size: 8gb # tensor-parallel workers talk through shared memory
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  data:
