package api

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func (c *cluster) dialSDK(identity string) *client.Client {
	cl, err := client.Dial(c.t.Context(), client.Config{Gateways: []string{c.edges[0].Addr()}, Certs: c.getCertsDirectory(identity), TTL: longTTL.AsDuration(), Timeout: waitTimeout})
	requireNoError(c.t, err)
	c.t.Cleanup(func() { _ = cl.Close() })
	return cl
}

func recordKeys(t *testing.T, cl *client.Client, name string, keyCount int) *client.Lease {
	t.Helper()
	lease, err := cl.Lock(t.Context(), name)
	requireNoError(t, err)
	requireNoError(t, lease.Record(t.Context(), "first"))
	var records errgroup.Group
	for i := range keyCount - 1 {
		// Long keys make the listing span several pages.
		records.Go(func() error { return lease.Record(t.Context(), fmt.Sprint(i, strings.Repeat(`"`, 240))) })
	}
	requireNoError(t, records.Wait())
	return lease
}

func TestOnceKeyIsRetainedAfterThousandLaterKeys(t *testing.T) {
	t.Parallel()
	lease := recordKeys(t, startCluster(t, 1).dialSDK(""), "job", 1100)
	if isRecorded, err := lease.Recorded(t.Context(), "first"); err != nil || !isRecorded {
		t.Errorf("Recorded returned %t, %v", isRecorded, err)
	}
}

func TestOnceKeysAreListedByPrefixAndDeletedByAdmin(t *testing.T) {
	t.Parallel()
	c := startTLSCluster(t)
	admin, billing := c.dialSDK("admin"), c.dialSDK("billing")
	lease := recordKeys(t, billing, "billing/job", 1500)
	recordKeys(t, admin, "secret", 1500)
	recordKeys(t, billing, "z/job", 1)

	keyCounts := map[string]int{}
	for key, err := range billing.OnceKeys(t.Context(), "") {
		requireNoError(t, err)
		keyCounts[key.Name+" by "+key.Identity]++
	}
	if len(keyCounts) != 2 || keyCounts["billing/job by billing"] != 1500 || keyCounts["z/job by billing"] != 1 {
		t.Errorf("the client lists %v", keyCounts)
	}
	page, httpTransport := new(pb.ListOnceKeysResponse), c.connectAs("billing", 0)
	requireNoError(t, httpTransport.get("/v1/once-keys?from=c", page))
	if strings.Contains(page.String(), "secret") {
		t.Errorf("the page names another identity's job: next is %q", page.Next)
	}
	expectCode(t, httpTransport.get("/v1/once-keys?name=secret", page), pb.Code_DENIED)

	expectCode(t, billing.DeleteOnceKey(t.Context(), "billing/job", "first"), pb.Code_DENIED)
	expectCode(t, admin.DeleteOnceKey(t.Context(), "billing/job", ""), pb.Code_INVALID)
	requireNoError(t, admin.DeleteOnceKey(t.Context(), "billing/job", "first"))
	if isRecorded, err := lease.Recorded(t.Context(), "first"); err != nil || isRecorded {
		t.Errorf("after the delete Recorded returned %t, %v", isRecorded, err)
	}
	if deletedCount, err := admin.DeleteOnceKeys(t.Context(), "billing/job"); err != nil || deletedCount != 1499 {
		t.Errorf("DeleteOnceKeys returned %d, %v, expected 1499", deletedCount, err)
	}
	if _, err := admin.DeleteOnceKeys(t.Context(), "billing/job"); !errors.Is(err, client.ErrNotFound) {
		t.Errorf("a second delete returned %v, expected ErrNotFound", err)
	}
}
