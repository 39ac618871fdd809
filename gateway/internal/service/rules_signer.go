package service

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// RulesSigner authenticates the tolerant group rules that workers resend after the gossip
// leader changes. It uses the gossip keys, which only edges have. With nil credentials
// it signs nothing, and every caller may set rules.
type RulesSigner struct{ credentials *auth.Credentials }

// SignRules returns the signature of the rules in membership, or nil if there is no gossip key.
func (s RulesSigner) SignRules(membership *pb.Membership) []byte {
	if keys := s.credentials.GossipKeys(); len(keys) > 0 {
		return computeRulesMAC(keys[0], membership.Group, membership)
	}
	return nil
}

func (s RulesSigner) verifyRules(group string, membership *pb.Membership) bool {
	return slices.ContainsFunc(s.credentials.GossipKeys(), func(key []byte) bool {
		return hmac.Equal(membership.Signature, computeRulesMAC(key, group, membership))
	})
}

// signNotifications replaces each Membership in frame with a signed copy, because other
// streams may share the original.
func (s RulesSigner) signNotifications(frame []*pb.Reply) {
	for i, reply := range frame {
		if reply.GetMembership() != nil {
			frame[i] = proto.CloneOf(reply)
			membership := frame[i].GetMembership()
			membership.Signature = s.SignRules(membership)
		}
	}
}

func computeRulesMAC(key []byte, group string, m *pb.Membership) []byte {
	spec, _ := m.Spec.MarshalVT() // fails only for messages with required fields
	mac := hmac.New(sha256.New, key)
	fmt.Fprintf(mac, "doyen group rules %q %d %d %t %d %q", group, m.GroupUid, m.Version, m.Frozen, m.DeletedUids, spec)
	return mac.Sum(nil)
}
