package service

import (
	"fmt"
	"strings"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestSampleGatewaysOffersStandaloneEdgesFirst(t *testing.T) {
	// Each letter is one edge: s is standalone and e is embedded, in upper case if it is in another zone.
	for edges, expected := range map[string]string{
		"":                 "",
		"eEsS":             "sSeE",
		"eeeeeeeeeess":     "sseeeeee",
		"eeeeessssssssss":  "ssssssss",
		"sssssssssEEEESEE": "ssssSEEE",
		"eeeeeeeeSSSSSSSS": "SSSSeeee",
	} {
		view := View{Self: &pb.Member{Id: "self", Status: pb.MemberStatus_MEMBER_STATUS_UP}}
		view.Members = []*pb.Member{view.Self, {Id: "failed", Gateway: "f", Status: pb.MemberStatus_MEMBER_STATUS_FAILED}}
		for i, letter := range edges {
			member := &pb.Member{Id: fmt.Sprint(i), Gateway: string(letter), Status: pb.MemberStatus_MEMBER_STATUS_UP, Embedded: letter == 'e' || letter == 'E'}
			if letter < 'a' {
				member.Zone = "other"
			}
			view.Members = append(view.Members, member)
		}
		if got := strings.Join(sampleGateways(view), ""); got != expected {
			t.Errorf("the edges %q gave %q, expected %q", edges, got, expected)
		}
	}
}
