package membership

import (
	"cmp"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/doyen/doyen/edge/internal/gossip"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/clusterid"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/transport"
)

// Config configures one edge's membership.
type Config struct {
	Name    string // a display name; the default is the edge's id
	Zone    string
	Cluster string // the default is the credentials' cluster, or else auth.DefaultCluster

	Gossip          string   // the listen address; port 0 selects a free port
	AdvertiseGossip string   // the default is the bound address
	Gateway         string   // the advertised address of the server passed to Register
	Join            []string // the seeds' gossip addresses

	Roles      []string
	Tags       map[string]string // the initial tags; see Node.SetTags
	IsEmbedded bool

	// Terms is shared with every other edge, through the leader. If nil, Start creates a Registry.
	Terms *clusterid.Registry

	NoLead   bool
	Profile  Profile
	Endpoint transport.Endpoint
	Logger   *slog.Logger // nil discards the logs

	// Tests lower these thresholds to exercise a large cluster's behavior. Zero selects the default.
	membersPerTick, treeThreshold, relayCount, snapshotBytesPerSecond int
}

// Profile selects the timeouts for a type of network. All edges of a cluster must use the same
// Profile.
type Profile string

// The profiles. The zero Profile means LAN.
const (
	LAN Profile = "lan"
	WAN Profile = "wan" // four times LAN's timeouts, for round-trip times of up to about 400 ms
)

// Timeouts are counted in ticks of the heartbeat interval and in search steps, not read from a clock.
// A ticker drops ticks while the process is paused, so a local pause does not make peers time out.
const (
	staleTicks          = 3  // after this many ticks without a heartbeat, a follower stops advertising its leader
	leaderTimeoutTicks  = 5  // after this many ticks without a heartbeat, a follower disconnects
	contactTimeoutTicks = 6  // how long an acknowledged heartbeat counts as contact; measured by the clock
	failureTimeoutTicks = 12 // long enough for a follower to time out and find a relay
	stabilizationTicks  = 2  // the delay before a converged view becomes stable
	maxUnstableTicks    = 20 // the delay before an unconverged view becomes stable
	probeIntervalTicks  = 4  // the interval between probe rounds
	probeTimeoutTicks   = 12 // the timeout of a Meet RPC
	rejoinIntervalTicks = 20 // the interval between joins of seeds and lost peers
	leaveTimeoutTicks   = 12 // how long Leave waits for acknowledgment

	bootstrapTimeoutSteps = 20 // how long a new edge searches before it bootstraps a cluster
	retryIntervalSteps    = 3  // the interval between a new edge's probes of a peer that had no cluster

	leftRetention   = time.Minute
	failedRetention = 15 * time.Minute
)

// computeFailureTimeoutTicks extends failureTimeoutTicks by one tick per 100 members, because
// reconnection time grows with cluster size.
func computeFailureTimeoutTicks(memberCount int) int { return failureTimeoutTicks + memberCount/100 }

func (p Profile) heartbeatInterval() time.Duration {
	if p == WAN {
		return time.Second
	}
	return 250 * time.Millisecond
}

// stepInterval returns the duration of one search step.
func (p Profile) stepInterval() time.Duration { return p.heartbeatInterval() * 2 / 5 }

// normalize validates c and applies the defaults.
func (c Config) normalize(id string) (Config, error) {
	c.Name = cmp.Or(c.Name, id)
	c.Cluster = cmp.Or(c.Cluster, c.Endpoint.Credentials.Identity().Cluster, auth.DefaultCluster)
	c.Terms = cmp.Or(c.Terms, clusterid.NewRegistry(c.Endpoint.GetHost().Uptime))
	c.membersPerTick = cmp.Or(c.membersPerTick, defaultMembersPerTick)
	c.treeThreshold, c.relayCount = cmp.Or(c.treeThreshold, defaultTreeThreshold), cmp.Or(c.relayCount, defaultRelayCount)
	c.snapshotBytesPerSecond = cmp.Or(c.snapshotBytesPerSecond, defaultSnapshotBytesPerSecond)
	c.Gossip = cmp.Or(c.Gossip, "127.0.0.1:0")
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	c.Profile = cmp.Or(Profile(strings.ToLower(strings.TrimSpace(string(c.Profile)))), LAN)
	if c.Profile != LAN && c.Profile != WAN {
		return c, fmt.Errorf("%q is not a timing profile; use %s or %s", c.Profile, LAN, WAN)
	}
	var seedsErr, gatewayErr error
	c.Join, seedsErr = transport.ParseAddresses(c.Join)
	c.Gateway, gatewayErr = gossip.ParseGatewayAddress(c.Gateway)
	return c, cmp.Or(limits.ValidateName("edge name", c.Name), limits.ValidateText("zone", c.Zone), limits.ValidateName("cluster name", c.Cluster), seedsErr, gatewayErr,
		limits.ValidateRoles(c.Roles), limits.ValidateTags(c.Tags))
}
