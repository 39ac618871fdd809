package core

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/doyen/doyen/core/filesystem"
	"github.com/doyen/doyen/core/internal/consensus"
	"github.com/doyen/doyen/core/internal/membership"
	"github.com/doyen/doyen/core/ledger"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/transport"
)

// Config describes a core. Name and Dir are required.
type Config struct {
	// Name labels the core. It is stored permanently in the data directory.
	Name string
	// Dir is the data directory, which is created if missing.
	Dir string
	// Listen is the gRPC listen address, and Raft is the Raft listen address. Port 0 picks a free
	// port. They default to 127.0.0.1:7400 and 127.0.0.1:7401.
	Listen, Raft string
	// AdvertiseListen and AdvertiseRaft are the addresses that peers dial. They default to the bound
	// addresses.
	AdvertiseListen, AdvertiseRaft string
	// Peers lists the Listen address of every core, this one included. If it is empty, an empty core
	// bootstraps a single-node cluster.
	Peers []string
	// Cluster is the cluster name. It defaults to the name in the credentials, or to "doyen".
	Cluster string
	// MaxTTL is the longest TTL that a session may have. It defaults to limits.DefaultMaxTTL.
	MaxTTL time.Duration
	// Restore is a backup file, or a stopped core's data directory, to bootstrap the cluster from.
	Restore string
	// EpochFloor is a lower bound on later epochs, in a new, restored or running
	// cluster. The leader uses the highest floor that any member was started with.
	EpochFloor uint64

	Endpoint transport.Endpoint
	Logger   *slog.Logger          // nil discards
	Metrics  prometheus.Registerer // may be nil; a Registerer supports only one Start

	// SnapshotBytes is the log growth that triggers a snapshot, 16 MiB by default.
	SnapshotBytes int64
	// WrapWrite, if set, runs every write to the log store. Tests block in it to stall the disk, or return
	// an error. Close and Kill time out on a blocked write, whose goroutine runs until it returns.
	WrapWrite func(write func() error) error
	// FileSystem, if set, writes the journal. Tests set it to simulate power loss.
	FileSystem filesystem.FileSystem

	// format is the highest ledger format supported. Tests set it to simulate other releases.
	format uint32
	// wallClock is time.Now, except in tests of a wrong clock.
	wallClock func() time.Time
}

// validateWithDefaults returns c with its defaults applied, or the first invalid setting.
func (c Config) validateWithDefaults() (Config, error) {
	self := c.Endpoint.Credentials.Identity()
	c.Name = strings.TrimSpace(c.Name)
	c.Cluster = cmp.Or(strings.TrimSpace(c.Cluster), self.Cluster, auth.DefaultCluster)
	c.Listen = cmp.Or(c.Listen, "127.0.0.1:7400")
	c.Raft = cmp.Or(c.Raft, "127.0.0.1:7401")
	c.MaxTTL = cmp.Or(c.MaxTTL, limits.DefaultMaxTTL)
	c.SnapshotBytes = cmp.Or(c.SnapshotBytes, consensus.DefaultSnapshotBytes)
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	c.format = cmp.Or(c.format, ledger.Format)
	if c.wallClock == nil {
		c.wallClock = time.Now
	}

	peers, err := transport.ParseAddresses(c.Peers)
	if err != nil {
		return c, fmt.Errorf("--peers: %w", err)
	}
	c.Peers = slices.Sorted(slices.Values(peers))
	if err := cmp.Or(limits.ValidateName("core", c.Name), limits.ValidateName("cluster", c.Cluster)); err != nil {
		return c, err
	}
	switch {
	case c.Dir == "":
		return c, errors.New("a core needs a data directory: pass --data DIR")
	case len(c.Peers) > membership.MaxMembers:
		return c, fmt.Errorf("--peers lists %d cores and the limit is %d: three or five are enough", len(c.Peers), membership.MaxMembers)
	case c.MaxTTL < limits.MinTTL || c.MaxTTL > limits.AbsoluteMaxTTL:
		return c, fmt.Errorf("--max-ttl is %v: choose from %v to %v", c.MaxTTL, limits.MinTTL, limits.AbsoluteMaxTTL)
	case c.SnapshotBytes < 0:
		return c, fmt.Errorf("SnapshotBytes is %d: give a positive size", c.SnapshotBytes)
	case c.EpochFloor > ledger.MaxEpochFloor:
		return c, fmt.Errorf("--epoch-floor is %d and the limit is %d: use the highest epoch that your stores have seen", c.EpochFloor, ledger.MaxEpochFloor)
	case !self.HasRole(auth.Core):
		return c, fmt.Errorf("the certificate has role %s: give --certs a core's directory", self.Role)
	case !self.IsAnonymous() && self.Cluster != c.Cluster:
		return c, fmt.Errorf("the certificate is for cluster %q, not %q: check --certs and --cluster", self.Cluster, c.Cluster)
	}
	return c, nil
}
