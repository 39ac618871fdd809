# Three cores and three edges with mutual TLS, on one machine. See docs/operations.md.
x-server: &server
  image: doyen
  user: ${CERTS_OWNER:?set it to the UID:GID that owns certs}
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    DOYEN_CERTS: /certs
    DOYEN_PEERS: core1:7400,core2:7400,core3:7400
    DOYEN_CORE: core1:7400,core2:7400,core3:7400
    DOYEN_JOIN: edge1:7410,edge2:7410,edge3:7410

# Nothing uses depends_on: no core is ready until all three have started.
# "-Y off" makes wget ignore http_proxy, which Docker may set in every container.
x-core: &core
  <<: *server
  healthcheck:
    test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:7402/readyz"]
    interval: 5s

x-edge: &edge
  <<: *server
  volumes: ["./certs/edge:/certs:ro"]
  healthcheck:
    test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:7422/readyz"]
    interval: 5s

services:
  core1:
    <<: *core
    command: >-
      doyen-core --name core1 --data /data/core --metrics 0.0.0.0:7402
      --listen 0.0.0.0:7400 --advertise-listen core1 --raft 0.0.0.0:7401 --advertise-raft core1
    volumes: ["./certs/core:/certs:ro", "core1:/data"]
  core2:
    <<: *core
    command: >-
      doyen-core --name core2 --data /data/core --metrics 0.0.0.0:7402
      --listen 0.0.0.0:7400 --advertise-listen core2 --raft 0.0.0.0:7401 --advertise-raft core2
    volumes: ["./certs/core:/certs:ro", "core2:/data"]
  core3:
    <<: *core
    command: >-
      doyen-core --name core3 --data /data/core --metrics 0.0.0.0:7402
      --listen 0.0.0.0:7400 --advertise-listen core3 --raft 0.0.0.0:7401 --advertise-raft core3
    volumes: ["./certs/core:/certs:ro", "core3:/data"]
  edge1:
    <<: *edge
    command: >-
      doyen-edge --name edge1 --metrics 0.0.0.0:7422
      --listen 0.0.0.0:7420 --advertise-listen edge1 --gossip 0.0.0.0:7410 --advertise-gossip edge1
    ports: ["127.0.0.1:7420:7420"]
  edge2:
    <<: *edge
    command: >-
      doyen-edge --name edge2 --metrics 0.0.0.0:7422
      --listen 0.0.0.0:7420 --advertise-listen edge2 --gossip 0.0.0.0:7410 --advertise-gossip edge2
    ports: ["127.0.0.1:7520:7420"]
  edge3:
    <<: *edge
    command: >-
      doyen-edge --name edge3 --metrics 0.0.0.0:7422
      --listen 0.0.0.0:7420 --advertise-listen edge3 --gossip 0.0.0.0:7410 --advertise-gossip edge3
    ports: ["127.0.0.1:7620:7420"]

volumes:
  core1:
  core2:
  core3:
