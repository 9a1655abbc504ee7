# A trainer that sends its weights to a server. Run it from the repository's root: rsrun --config configs/roles.yaml
env:
  PORT: 8123
roles:
  server:
    command: examples/serve.py
    nnodes: 1
    nproc-per-node: 1
    service: true
    max-restarts: 3
  trainer:
    command: examples/train_and_send.py
    nproc-per-node: 2
    wait-for: server:8123
