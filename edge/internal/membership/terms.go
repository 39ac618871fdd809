package membership

import (
	"slices"

	"github.com/doyen/doyen/proto/clusterid"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// maxSharedTerms bounds leaderStream.sharedTerms.
const maxSharedTerms = 16

// IsTermShared reports whether the gossip leader has the core term key, and this edge has every
// term that the gossip leader had at that time. If two edges start to use different core clusters,
// at least one therefore has the other's term.
func (n *Node) IsTermShared(key clusterid.Key) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.upstream != nil {
		return !n.upstream.sharesTerms || slices.Contains(n.upstream.sharedTerms, key)
	}
	return n.leadership != nil && n.joined && n.summary.converged && len(n.listUnknownPeers(n.roster)) == 0
}

// PublishTerms sends Config.Terms to the other edges immediately, because a core could restart
// before the next heartbeat.
func (n *Node) PublishTerms() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.hasUrgentTerms = true
	n.propagateState()
}

// mergeTerms records the terms in a follower's report.
func (l *leaderState) mergeTerms(report *pb.FollowRequest_Report) {
	terms := l.node.cfg.Terms
	version := terms.GetVersion()
	terms.MergeReports(report.Terms...)
	if report.UrgentTerms && terms.GetVersion() != version {
		l.node.PublishTerms()
	}
}

// removeEchoedTerms removes the reports that only repeat one in received, which the leader has sent.
func removeEchoedTerms(reports, received []*pb.TermReport) []*pb.TermReport {
	return slices.DeleteFunc(reports, func(report *pb.TermReport) bool {
		return slices.ContainsFunc(received, func(known *pb.TermReport) bool {
			// Without a term id, ElapsedMillis does not identify a report.
			return report.TermId != "" && clusterid.GetKey(report) == clusterid.GetKey(known) && report.ElapsedMillis == known.ElapsedMillis &&
				report.Revision == known.Revision && slices.Equal(report.DivergedTermIds, known.DivergedTermIds)
		})
	})
}

// recordSharedTerms adds the terms in heartbeat to sharedTerms. The caller must hold Node.mu.
func (l *leaderStream) recordSharedTerms(heartbeat *pb.FollowResponse_Beat) {
	l.sharesTerms, l.heartbeatTerms = heartbeat.SharesTerms, heartbeat.Terms
	for _, term := range heartbeat.Terms {
		if key := clusterid.GetKey(term); !slices.Contains(l.sharedTerms, key) {
			l.sharedTerms = append(l.sharedTerms[max(0, len(l.sharedTerms)+1-maxSharedTerms):], key)
		}
	}
}
