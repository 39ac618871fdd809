package httpapi

import (
	"bytes"
	"runtime"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func FuzzScanJSONPreservesValidRequests(f *testing.F) {
	f.Add([]byte(`{"group":"mode","mode":"tolerant","worker":{"name":"\"mode\":\"a\"","labels":["mode","b"]}}`))
	f.Add([]byte(`{"mode" : "FENCED", "group":"g", "held":[{"ended":"\u004cAPSED","detail":"ended","claim":"x"},{"ended":null,"detail":"y"}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		scanned, expected, actual := bytes.Clone(data), new(pb.SyncGroupRequest), new(pb.SyncGroupRequest)
		shape, scanErr := scanJSON(scanned)
		if protojson.Unmarshal(data, expected) != nil || scanErr != nil { // scanJSON is stricter about numbers
			return
		}
		if err := protojson.Unmarshal(scanned, actual); err != nil || !proto.Equal(actual, expected) || shape.objectCount <= len(expected.Held) {
			t.Fatalf("got %v, error %v and shape %+v; expected %v", actual, err, shape, expected)
		}
	})
}

func TestBodyReservationCoversDecodingAllocations(t *testing.T) {
	for _, c := range []struct {
		element string
		count   int
	}{
		{`{}`, limits.MaxListLength},
		{`{"partition":1,"epoch":"1799999999999999"}`, 4000},
		{`{"partition":1,"claim":"a","heldFor":"1s","checkpoint":"","ended":"LAPSED","detail":"x"}`, 4000},
		{`{"checkpoint":"` + strings.Repeat("A", 5460) + `"}`, 190},
	} {
		data := []byte(`{"held":[` + strings.Repeat(c.element+",", c.count-1) + c.element + `]}`)
		requireDecoding := func() jsonShape {
			shape, scanErr := scanJSON(data)
			if err := protojson.Unmarshal(data, new(pb.SyncGroupRequest)); err != nil || scanErr != nil {
				t.Fatal(err, scanErr)
			}
			return shape
		}
		requireDecoding() // initializes the descriptors
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		shape := requireDecoding()
		runtime.ReadMemStats(&after)
		allocatedBytes, reservedBytes := len(data)+int(after.TotalAlloc-before.TotalAlloc), bodyCopyCount*len(data)+shape.estimateDecodingBytes()
		if allocatedBytes > reservedBytes {
			t.Errorf("%.50s: allocated %d bytes, and reserved %d", c.element, allocatedBytes, reservedBytes)
		}
	}
}
