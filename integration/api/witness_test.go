package api

import (
	"bytes"
	"crypto/sha256"
	"strings"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestReportExitNeedsTokenAndHoldersIdentity(t *testing.T) {
	t.Parallel()
	c := startTLSCluster(t)
	holder, admin := c.connectAs("billing", 0), c.connectAs("admin", 0)
	token := bytes.Repeat([]byte{7}, 32)
	hash, opened := sha256.Sum256(token), new(pb.OpenSessionResponse)
	requireNoError(t, holder.post("/v1/sessions", &pb.OpenSessionRequest{Name: "job", Ttl: longTTL, WitnessHash: hash[:]}, opened))
	holder.acquireLock(opened.Session, "billing/job")
	reportExit := func(caller *apiClient, request *pb.ReportExitRequest) error {
		return caller.post("/v1/sessions/report-exit", request, new(pb.Done))
	}

	expectCode(t, reportExit(holder, &pb.ReportExitRequest{Token: token[:31]}), pb.Code_INVALID)
	requireNoError(t, reportExit(holder, &pb.ReportExitRequest{Token: hash[:]}))
	requireNoError(t, reportExit(admin, &pb.ReportExitRequest{Token: token, Identity: "billing"}))
	_, err := holder.RenewSession(t.Context(), &pb.SessionRequest{Session: opened.Session})
	requireNoError(t, err)

	for range 2 {
		requireNoError(t, reportExit(holder, &pb.ReportExitRequest{Token: token}))
	}
	_, err = holder.RenewSession(t.Context(), &pb.SessionRequest{Session: opened.Session})
	expectCode(t, err, pb.Code_SESSION_EXPIRED)
	history := new(pb.HistoryResponse)
	requireNoError(t, holder.get("/v1/history?resource=billing/job", history))
	if !strings.Contains(history.String(), "a witness reported that job exited") {
		t.Errorf("the history is %v", history)
	}
}
