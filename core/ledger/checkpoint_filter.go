package ledger

import pb "github.com/doyen/doyen/proto/doyen/v1"

// applyCheckpointFilter removes from replay the checkpoints that filter does not list, and adds the
// incarnation to its memberships. filter may be nil. It changes no state, so it needs no format check.
func (l *Ledger) applyCheckpointFilter(replay []*pb.Reply, filter *pb.CheckpointFilter) {
	if filter == nil {
		return
	}
	isListed := buildTokenSet(filter)
	for _, reply := range replay {
		if membership := reply.GetMembership(); membership != nil {
			membership.Incarnation = l.incarnation
		}
		if grant := reply.GetGrant(); grant != nil && !isListed[grant.Epoch] {
			grant.Checkpoint, grant.OmittedCheckpointBytes = nil, uint32(len(grant.Checkpoint))
		}
	}
}

func buildTokenSet(filter *pb.CheckpointFilter) map[uint64]bool {
	isListed := make(map[uint64]bool, len(filter.GetTokens()))
	for _, token := range filter.GetTokens() {
		isListed[token] = true
	}
	return isListed
}
