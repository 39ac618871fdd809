package ledger

import (
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// witnessKey identifies the sessions that one witness may end.
type witnessKey struct{ identity, tokenHash string }

// endWitnessedSessions ends the sessions that appointed the owner of report.Token. A report names no
// session, so it covers every session that the holder opened, including one whose id it never received.
// It succeeds if there is none, as for a duplicate report or under format 1.
func (l *Ledger) endWitnessedSessions(report *pb.ReportExitRequest) *pb.Reply {
	key := witnessKey{report.Identity, string(command.HashWitnessToken(report.Token))}
	l.endSessions(sortByRequest(l.witnessed[key]), pb.Reason_EXITED)
	return newOKReply()
}

func (l *Ledger) addToWitnessIndex(s *session) {
	if s.witnessHash == "" {
		return
	}
	key := witnessKey{s.identity, s.witnessHash}
	if l.witnessed[key] == nil {
		l.witnessed[key] = map[uint64]*session{}
	}
	l.witnessed[key][uint64(s.id)] = s
}

func (l *Ledger) removeFromWitnessIndex(s *session) {
	key := witnessKey{s.identity, s.witnessHash}
	delete(l.witnessed[key], uint64(s.id))
	if len(l.witnessed[key]) == 0 {
		delete(l.witnessed, key)
	}
}
