package api

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/doyen/doyen/edge"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestBadRequestsAreRejectedWithCause(t *testing.T) {
	t.Parallel()
	gateway := startCluster(t, 1).connectPlaintext(0)
	const set, validBody = "/v1/groups/set", `{"group":"g","spec":{"partitions":2}}`
	const sync = "/v1/groups/sync"
	for _, c := range []struct {
		method, path, body, header string
		status                     int
		cause                      string
	}{
		{"POST", set, `{"group":`, "", 400, "not this call's JSON"},
		{"POST", set, validBody + "x", "", 400, "not this call's JSON"},
		{"POST", set, "{\"group\":\"\xff\"}", "", 400, "UTF-8"},
		{"POST", set, `{"gruop":"g"}`, "", 400, `unknown field "gruop"`},
		{"POST", set + "?mode=fenced", validBody, "", 400, "no query parameters"},
		{"POST", set, validBody + strings.Repeat(" ", 1<<20), "", 413, "1048576"},
		{"POST", "/v1/sessions", `{"name":"job","ttl":"5"}`, "", 400, "Duration"},
		{"POST", "/v1/sessions", "", "", 400, "name"},
		{"POST", sync, `{"group":"g"}`, "", 400, "worker"},
		{"POST", sync, `{"group":"g","worker":{"name":"w"},"cursor":"AAAA"}`, "", 400, "cursor"},
		{"POST", sync, `{"group":"g","worker":{"name":"w","capacity":2001}}`, "", 400, "2000"},
		{"POST", sync, `{"group":"g","worker":{"name":"w"},"cursor":"CAEQAQ==","held":[{"partition":4294967295,"epoch":"1"}]}`, "", 400, "no group has a partition"},
		{"POST", "/openapi.json", "", "", 405, "use GET"},
		{"GET", set, "", "", 405, "use POST"},
		{"POST", "/v1/locks", "prefix=a", "", 405, "use GET"},
		{"DELETE", "/v1/locks", "", "", 405, "use GET"},
		{"GET", "/v1/locks", "{}", "", 400, "no body"},
		{"GET", "/v1/locks?prefx=a", "", "", 400, `"prefx"`},
		{"GET", "/v1/locks?prefix=%zz", "", "", 400, "malformed"},
		{"GET", "/v1/groups/locate?group=g&key=%ff", "", "", 400, "UTF-8"},
		{"GET", "/v1/check?resource=a&epoch=x", "", "", 400, "epoch"},
		{"GET", "/v1/locks/watch?nme=a", "", "", 400, `"nme"`},
		{"GET", "/v1/locks/watch?name=a%23b", "", "", 400, "lock name"},
		{"GET", "/v1/nothing", "", "", 404, "no route"},
		{"POST", set, validBody, "Origin: http://site.example", 403, "another origin"},
		{"POST", set, validBody, "Sec-Fetch-Site: same-site", 403, "another origin"},
		{"POST", set, validBody, "Host: site.example:7421", 403, "site.example"},
		{"GET", "/v1/locks", "", "Host: site.example", 403, "site.example"},
	} {
		r := gateway.newRequest(c.method, c.path, c.body)
		if name, value, _ := strings.Cut(c.header, ": "); name == "Host" {
			r.Host = value
		} else if name != "" {
			r.Header.Set(name, value)
		}
		status, body, err := gateway.sendRequest(r)
		requireNoError(t, err)
		e := new(pb.Error)
		if protojson.Unmarshal(body, e) != nil || status != c.status || !strings.Contains(e.Message, c.cause) {
			t.Errorf("%s %s %.40s %s: got %d %s; expected %d naming %q", c.method, c.path, c.body, c.header, status, body, c.status, c.cause)
		}
	}
	groups := new(pb.ListGroupsResponse)
	requireNoError(t, gateway.get("/v1/groups", groups))
	if len(groups.Groups) > 0 {
		t.Fatalf("a refused call made %v", groups)
	}

	own := gateway.newRequest("POST", set, "\uFEFF"+`{"group":"g","mode":"tolerant","spec":{"partitions":2}}`+"\r\n")
	own.Host = "LocalHost:7421"
	own.Header.Set("Sec-Fetch-Site", "same-origin")
	requireNoError(t, gateway.callJSON(own, new(pb.Group)))
	requireNoError(t, gateway.get("/v1/groups?mode=Tolerant", groups))
	if len(groups.Groups) != 1 {
		t.Fatalf("a request with a BOM, CRLF and mixed case created %v", groups)
	}
}

// listRoutes reads the served OpenAPI, and maps each gRPC method to "METHOD /path".
func (c *apiClient) listRoutes() map[string]string {
	_, body, err := c.sendRequest(c.newRequest("GET", "/openapi.json", ""))
	requireNoError(c.t, err)
	var document struct {
		Paths map[string]map[string]struct{ OperationID string }
	}
	requireNoError(c.t, json.Unmarshal(body, &document))
	routes := map[string]string{}
	for path, methods := range document.Paths {
		for method, operation := range methods {
			routes[strings.Replace(operation.OperationID, "_", "/", 1)] = strings.ToUpper(method) + " " + path
		}
	}
	return routes
}

func readHTTPManual(t *testing.T) string {
	text, err := os.ReadFile("../../docs/http.md")
	requireNoError(t, err)
	return string(text)
}

func TestManualListsEveryRoute(t *testing.T) {
	t.Parallel()
	text, routes := readHTTPManual(t), startCluster(t, 1).connectPlaintext(0).listRoutes()
	for method, route := range routes {
		_, name, _ := strings.Cut(method, "/")
		if !strings.Contains(text, "| `"+route+"` | `"+name+"` |") {
			t.Errorf("docs/http.md lacks %s (%s)", route, name)
		}
	}
	if rows := strings.Count(text, "| `GET /") + strings.Count(text, "| `POST /"); rows != len(routes) {
		t.Errorf("docs/http.md lists %d routes, and there are %d", rows, len(routes))
	}
}

func TestWatchesSendSnapshotChangesAndStaleFlag(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	gateway := c.connectPlaintext(0)
	nextOwners, nextLock := gateway.openWatch("/v1/groups/watch?group=orders"), gateway.openWatch("/v1/locks/watch?name=a/b")
	update, lock := new(pb.WatchOwnersResponse), new(pb.WatchLockResponse)
	for !update.Reset_ {
		nextOwners(update)
	}
	for lock.Lock == nil {
		nextLock(lock)
	}
	if update.Partitions != 0 || lock.Lock.Holder != "" {
		t.Fatalf("the watches began with %v and %v", update, lock)
	}

	epoch := gateway.acquireLock(gateway.openSession("job"), "a/b")
	for lock.Lock.GetEpoch() != epoch {
		nextLock(lock)
	}
	w := newPoller(gateway, "w1", pb.Mode_FENCED, 300)
	w.syncUntilHeld(300)
	for rows := map[uint32]bool{}; len(rows) < 300 || update.More; {
		nextOwners(update)
		for _, row := range update.Owners {
			if row.Owner == "w1" && row.Epoch == w.held[row.Partition].Epoch {
				rows[row.Partition] = true
			}
		}
	}

	c.core.Kill()
	for !update.Stale {
		nextOwners(update)
	}
	for nextLock(lock); !lock.Stale; {
		nextLock(lock)
	}
}

func TestEdgeCloseEndsWatchesAndFreesPort(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	c.connectPlaintext(0).openWatch("/v1/members/watch") // the response headers precede the first event
	requireNoError(t, c.edges[0].Close())
	if conn, err := net.Dial("tcp", c.edges[0].HTTPAddr()); err == nil {
		conn.Close()
		t.Fatal("the port is still open")
	}
}

func TestHTTPIsDisabledByDefaultAndAcceptsAdvertisedHost(t *testing.T) {
	t.Parallel()
	logger := new(cluster).newLogger()
	off, err := edge.Start(t.Context(), edge.Config{Logger: logger})
	requireNoError(t, err)
	defer off.Kill()
	if off.HTTPAddr() != "" {
		t.Fatalf("HTTP is on at %s", off.HTTPAddr())
	}
	if _, err := edge.Start(t.Context(), edge.Config{HTTP: "0.0.0.0:0", Logger: logger}); err == nil || !strings.Contains(err.Error(), "--certs") {
		t.Fatalf("plaintext beyond loopback: %v", err)
	}
	named, err := edge.Start(t.Context(), edge.Config{HTTP: "127.0.0.1:0", AdvertiseHTTP: "Doyen.example", Logger: logger})
	requireNoError(t, err)
	defer named.Kill()
	gateway := &apiClient{t: t, http: &http.Client{Transport: new(http.Transport)}, url: "http://" + strings.Replace(named.HTTPAddr(), "doyen.example", "127.0.0.1", 1)}
	r := gateway.newRequest("GET", "/v1/members", "")
	r.Host = named.HTTPAddr()
	requireNoError(t, gateway.callJSON(r, new(pb.ListMembersResponse)))
}

func TestListOwnersPaginatesWithinJSONSizeLimit(t *testing.T) {
	t.Parallel()
	const partitions = 20_000 // one page in protobuf, and over 2 MiB in JSON
	gateway := startCluster(t, 1).connectPlaintext(0)
	requireNoError(t, gateway.post("/v1/groups/set", &pb.SetGroupRequest{Group: "orders", Spec: &pb.GroupSpec{Partitions: partitions}}, new(pb.Group)))
	var listed uint32
	for page := new(pb.ListOwnersResponse); listed == 0 || page.Next != 0; {
		requireNoError(t, gateway.get(fmt.Sprint("/v1/groups/owners?group=orders&from=", page.Next), page)) // get fails for a body over 1 MiB
		for _, row := range page.Owners {
			listed++
			if row.Partition != listed-1 {
				t.Fatalf("row %d is %v", listed, row)
			}
		}
	}
	if listed != partitions {
		t.Errorf("%d partitions were listed", listed)
	}
}
