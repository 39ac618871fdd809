-- Applications add a row in the transaction that makes the change it announces.
-- shard is xxhash64(key) mod 16, which in Go is client.PartitionOf(key, 16).
CREATE TABLE outbox (
  id BIGSERIAL PRIMARY KEY,
  shard INTEGER NOT NULL CHECK (shard BETWEEN 0 AND 15),
  key TEXT NOT NULL,
  payload TEXT NOT NULL
);
CREATE INDEX outbox_by_shard ON outbox (shard, id);

-- The relay's destination. No constraint stops a duplicate: the lease and its
-- guard do.
CREATE TABLE delivered (
  position BIGSERIAL,
  id BIGINT NOT NULL,
  key TEXT NOT NULL,
  payload TEXT NOT NULL
);
