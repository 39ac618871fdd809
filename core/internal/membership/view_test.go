package membership

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func newStatus(i int) *pb.CoreStatus {
	return &pb.CoreStatus{Id: fmt.Sprintf("c%d#s", i), Address: fmt.Sprintf("h%d:1", i), RaftAddress: fmt.Sprintf("h%d:2", i), Peers: []string{"h1:1", "h2:1", "h3:1"}, Format: 1}
}

// buildView builds a View from one code per member: L leader, F follower, O leaderless, M leaderless with a
// longer log, D unreachable, S disk fault, N non-voter.
func buildView(memberCodes string) View {
	var v View
	for i, code := range memberCodes {
		s := newStatus(i + 1)
		s.LastIndex, s.CaughtUp = 10, true
		m := Member{Address: NewAddress(s), Status: s, Voter: code != 'N'}
		switch code {
		case 'L':
			s.Leading = true
		case 'O':
			s.Leaderless = true
		case 'M':
			s.Leaderless, s.LastIndex = true, 11
		case 'D':
			m.ProbeErr = errors.New("unreachable")
		case 'S':
			s.Fault, s.LastIndex = "full", 12
		}
		v.Members = append(v.Members, m)
	}
	return v
}

func TestSelectCandidateRequiresLeaderlessMajority(t *testing.T) {
	for memberCodes, expected := range map[string]string{
		"O": "c1", "DOO": "c2", "DOM": "c3", "SOO": "c2", "DDOMO": "c4",
		"LOO": "", "DOF": "", "DDO": "", "DON": "", "DDOOF": "", "DFOOO": "",
	} {
		id, ok := buildView(memberCodes).SelectCandidate()
		if ok != (expected != "") || ok && id.Name() != expected {
			t.Errorf("%s: got %q, %v; expected %q", memberCodes, id, ok, expected)
		}
	}
}

func TestCheckRemovalRequiresHealthyMajority(t *testing.T) {
	for memberCodes, allowed := range map[string]bool{ // the last member is removed
		"L": false, "NL": false, "LF": true, "LFF": true, "LFD": true, "LDF": false, "LSF": false,
		"LNDF": false, "LDFN": true, "LFFDF": true, "LFDDF": false, "LFFDD": true,
	} {
		v := buildView(memberCodes)
		if err := v.CheckRemoval(v.Members[len(memberCodes)-1]); (err == nil) != allowed {
			t.Errorf("%s: got %v", memberCodes, err)
		}
	}
}

func TestCheckAdmissionValidatesNameLogFormatAndLimit(t *testing.T) {
	for _, testCase := range []struct {
		memberCodes, id string
		lastIndex       uint64
		activeFormat    uint32
		expected        string
	}{
		{"LFF", "c4#new", 0, 1, " <nil>"},
		{"LFD", "c3#new", 0, 1, "c3#s <nil>"},
		{"LFF", "c3#new", 0, 1, "choose another --name"},
		{"LFF", "c4#new", 7, 1, "holds a log"},
		{"LFF", "c4#new", 0, 2, "upgrade it"},
		{"LFFFFFFFF", "x#new", 0, 1, "the limit"},
	} {
		replacedID, err := buildView(testCase.memberCodes).CheckAdmission(&pb.CoreStatus{Id: testCase.id, LastIndex: testCase.lastIndex, Format: 1}, "ours", testCase.activeFormat)
		if actual := fmt.Sprintf("%s %v", replacedID, err); !strings.Contains(actual, testCase.expected) {
			t.Errorf("%+v: got %s", testCase, actual)
		}
	}
}

func TestCommonFormatIsMinimumOrZeroIfMemberIsUnreachable(t *testing.T) {
	v := buildView("LFN")
	v.Members[0].Status.Format, v.Members[1].Status.Format, v.Members[2].Status.Format = 3, 3, 2
	if actual, unreachableFormat := v.ComputeCommonFormat(), buildView("LFD").ComputeCommonFormat(); actual != 2 || unreachableFormat != 0 {
		t.Errorf("got %d and %d", actual, unreachableFormat)
	}
}

func TestPlanBootstrapSelectsOneNodeWhenAllPeersAreEmpty(t *testing.T) {
	for name, testCase := range map[string]struct {
		mutate   func(response []PeerResponse)
		expected [2]string // for the first and second peer
	}{
		"all empty":       {func([]PeerResponse) {}, [2]string{"3 <nil>", "waiting for peer h1:1 to bootstrap"}},
		"one unreachable": {func(response []PeerResponse) { response[2].Status, response[2].Err = nil, errors.New("down") }, [2]string{"waiting for peer h3:1", "waiting for peer h3:1"}},
		"one has a log":   {func(response []PeerResponse) { response[2].Status.LastIndex = 1 }, [2]string{"0 <nil>", "0 <nil>"}},
		"lists differ":    {func(response []PeerResponse) { response[2].Status.Peers = nil }, [2]string{"the same list", "the same list"}},
		"names repeat":    {func(response []PeerResponse) { response[2].Status.Id = "c1#t" }, [2]string{"both named c1", "both named c1"}},
		"one restores":    {func(response []PeerResponse) { response[1].Status.Restore = "x" }, [2]string{"waiting for peer h2:1 to bootstrap", "3 <nil>"}},
		"backups differ": {
			func(response []PeerResponse) { response[1].Status.Restore, response[2].Status.Restore = "x", "y" },
			[2]string{"differ in --restore", "differ in --restore"},
		},
		"restore while a peer has a log": {
			func(response []PeerResponse) { response[0].Status.Restore, response[2].Status.LastIndex = "x", 1 },
			[2]string{"old cores stopped", "0 <nil>"},
		},
	} {
		var responses []PeerResponse
		for i := 1; i <= 3; i++ {
			responses = append(responses, PeerResponse{Addr: newStatus(i).GetAddress(), Status: newStatus(i)})
		}
		testCase.mutate(responses)
		for i, expected := range testCase.expected {
			voters, err := PlanBootstrap(responses[i].Status, responses)
			if actual := fmt.Sprint(len(voters), " ", err); !strings.Contains(actual, expected) {
				t.Errorf("%s, peer %d: got %q, expected %q", name, i+1, actual, expected)
			}
		}
	}
}

func TestAddressRoundTripsNameWithSpaces(t *testing.T) {
	response := Address{ID: NewID("rack 1 core", "s"), Listen: "[::1]:1", Raft: "h:2"}
	if actual := ParseAddress(response.String()); actual != response || actual.ID.Name() != "rack 1 core" {
		t.Errorf("got %+v", actual)
	}
}

func TestCheckAdmissionAcceptsLogOnlyFromJoiningCore(t *testing.T) {
	for _, testCase := range []struct {
		joining                    bool
		joinerClusterID, clusterID string
		admitted                   bool
	}{
		{true, "a", "a", true},
		{false, "a", "a", false},
		{true, "b", "a", false},
		{true, "", "a", false},
		{true, "", "", false},
	} {
		joiner := &pb.CoreStatus{Id: "c4#new", LastIndex: 7, Format: 1, Joining: testCase.joining, ClusterId: testCase.joinerClusterID}
		if _, err := buildView("LFF").CheckAdmission(joiner, testCase.clusterID, 1); (err == nil) != testCase.admitted {
			t.Errorf("%+v: got %v", testCase, err)
		}
	}
}
