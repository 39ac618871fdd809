package membership

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/edge/internal/election"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

const snapshotReuseTicks = 8

// membershipUpdate is one immutable version of the state that the leader sends to its followers.
type membershipUpdate struct {
	roster       election.Roster
	summary      summary
	timestamp    time.Duration
	lineageStart time.Duration
	contactCount int
	following    []byte // summary.followerBitmap, converted once for all followers
	pages        *pageCache
}

// pageCache holds the encoded diffs to one roster, so that each is computed and encoded once for all
// followers.
type pageCache struct {
	mu     sync.Mutex
	byBase map[pageKey][]encodedResponse
}

type pageKey struct {
	base         election.Version
	isCompressed bool
}

func newPageCache() *pageCache {
	return &pageCache{byBase: make(map[pageKey][]encodedResponse)}
}

// encodedResponse is a marshaled pb.FollowResponse. It implements transport.SharedMessage.
type encodedResponse []byte

func (r encodedResponse) Encode(transport.Encoding, func(proto.Message) ([]byte, error)) ([]byte, error) {
	return r, nil // The Peer service has no JSON transport.
}

// getPagesFrom returns the diff from baseRoster.
func (u *membershipUpdate) getPagesFrom(baseRoster election.Roster, isCompressed bool) ([]encodedResponse, error) {
	if baseRoster.Version() == u.roster.Version() {
		return nil, nil
	}
	cache, key := u.pages, pageKey{baseRoster.Version(), isCompressed}
	cache.mu.Lock()
	defer cache.mu.Unlock()
	pages := cache.byBase[key]
	if pages != nil {
		return pages, nil
	}
	for _, page := range encodeRosterPages(baseRoster, u.roster) {
		if isCompressed {
			if err := compressPage(page); err != nil {
				return nil, err
			}
		}
		data, err := proto.Marshal(&pb.FollowResponse{Body: &pb.FollowResponse_Page{Page: page}})
		if err != nil {
			return nil, err
		}
		pages = append(pages, data)
	}
	cache.byBase[key] = pages
	return pages, nil
}

// updateStream is the leader's end of one follower's stream.
type updateStream struct {
	leader   *leaderState
	follower *follower
	stream   pb.Peer_FollowServer
	ctx      context.Context // follower.disconnect cancels it

	// The fields below describe what the follower has. Only the sending goroutine accesses them.
	baseRoster   election.Roster
	announced    summary
	termsVersion uint64
}

// openUpdateStream admits one follower. Unless it fails, the caller must call serve.
func (l *leaderState) openUpdateStream(stream pb.Peer_FollowServer, hello *pb.FollowRequest_Hello, edge election.State) (serve func() error, err error) {
	var mergedRoster rosterAssembler
	for more := hello.IsSteppingDown; more; {
		request, err := stream.Recv()
		if err != nil {
			return nil, err
		}
		if err := mergedRoster.addPage(request.GetPage()); err != nil {
			return nil, wrapInvalidArgument(err)
		}
		more = !request.GetPage().Last
	}
	f := &follower{
		id: edge.Self.ID, member: edge.Self, lineage: edge.Lineage, hasAttributes: edge.Self.Attributes.Version != 0,
		supportsPacing: hello.SupportsPacing, wake: newSignal(),
	}
	s := &updateStream{leader: l, follower: f, stream: stream}
	s.baseRoster = l.findBaseRoster(election.Version{Digest: hello.Digest, AttributesDigest: hello.AttributesDigest}, f.hasAttributes)
	// A leader that steps down is never queued, because its followers wait for it.
	if s.baseRoster.Lineage() == "" && f.supportsPacing && !hello.IsSteppingDown {
		if err := l.waitForSnapshotBudget(stream); err != nil {
			return nil, wrapUnavailable(err)
		}
	}
	s.ctx, f.disconnect = context.WithCancel(l.ctx)
	if err := l.admitFollower(f, mergedRoster.roster); err != nil {
		f.disconnect()
		return nil, wrapUnavailable(err)
	}
	return s.serve, nil
}

// serve sends an update each time that the follower is woken. A slow follower skips to the latest
// update, so nothing is queued.
func (s *updateStream) serve() error {
	defer s.follower.disconnect()
	defer s.leader.removeFollower(s.follower)
	go s.receiveReports()
	for {
		select {
		case <-s.follower.wake:
		case <-s.ctx.Done():
			return wrapUnavailable(errNoLeader)
		}
		if err := s.sendLatestUpdate(); err != nil {
			return err
		}
	}
}

func (s *updateStream) receiveReports() {
	defer s.follower.disconnect()
	for {
		request, err := s.stream.Recv()
		if err != nil || request.GetReport() == nil {
			return
		}
		s.leader.mergeTerms(request.GetReport())
		if s.leader.handleReport(s.follower, request.GetReport()) != nil {
			return
		}
	}
}

func (s *updateStream) sendLatestUpdate() error {
	l, f, n := s.leader, s.follower, s.leader.node
	n.mu.Lock()
	update, snapshot, skippedTicks := l.latestUpdate, l.latestUpdate, f.skippedTicks
	if s.baseRoster.Lineage() == "" {
		snapshot = l.selectSnapshot()
	}
	n.mu.Unlock()
	hasNewRoster := s.baseRoster.Version() != update.roster.Version()
	for _, target := range [...]*membershipUpdate{snapshot, update} {
		pages, err := target.getPagesFrom(s.baseRoster, f.supportsPacing)
		if err != nil {
			return err
		}
		for _, page := range pages {
			if err := s.stream.SendMsg(page); err != nil {
				return err
			}
		}
		s.baseRoster = target.roster
	}
	heartbeat := &pb.FollowResponse_Beat{
		Stamp: int64(update.timestamp), SharesTerms: true, SkippedTicks: uint32(skippedTicks), ContactCount: uint32(update.contactCount),
	}
	heartbeat.Terms, s.termsVersion = n.cfg.Terms.ExportSince(s.termsVersion)
	if hasNewRoster || update.summary != s.announced {
		heartbeat.Summary = encodeSummary(update.summary, update.following, n.host.Uptime()-update.lineageStart)
	}
	s.announced = update.summary
	return s.stream.Send(&pb.FollowResponse{Body: &pb.FollowResponse_Beat_{Beat: heartbeat}})
}

// findBaseRoster returns the roster that a new follower already has, or an empty one if the leader does
// not know it. Sending each follower the full roster after a failover would be quadratic in the
// cluster size.
func (l *leaderState) findBaseRoster(version election.Version, hasAttributes bool) election.Roster {
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	for _, rosters := range [][]election.Roster{l.node.recentRosters, l.inheritedRosters} {
		for _, known := range slices.Backward(rosters) {
			if matchesVersion(known.Version(), version, hasAttributes) {
				return known
			}
		}
	}
	return election.Roster{}
}

// selectSnapshot returns the update whose roster a follower that has none receives first, before the diff
// from it. Reusing it saves encoding the whole roster for each batch of admissions. The caller must hold mu.
func (l *leaderState) selectSnapshot() *membershipUpdate {
	if l.snapshot == nil || l.latestUpdate.timestamp-l.snapshot.timestamp > snapshotReuseTicks*l.node.heartbeatInterval {
		l.snapshot = l.latestUpdate
	}
	return l.snapshot
}
