package httpapi

import (
	"bytes"
	"encoding/json/jsontext"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

const pollPath = "/v1/groups/sync"

// findCursor returns the cursor in prefix, the start of a poll's body, or nil if there is none.
func findCursor(prefix []byte) []byte {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(trimByteOrderMark(prefix)))
	if token, err := decoder.ReadToken(); err != nil || token.Kind() != '{' {
		return nil
	}
	for {
		name, err := decoder.ReadToken()
		if err != nil || name.Kind() != '"' {
			return nil
		}
		isCursor := name.String() == "cursor"
		value, err := decoder.ReadValue()
		if err != nil {
			return nil
		}
		if isCursor {
			var request pb.SyncGroupRequest
			_ = protojson.Unmarshal(slices.Concat([]byte(`{"cursor":`), value, []byte("}")), &request) // an error leaves the cursor nil
			return request.Cursor
		}
	}
}

// trimByteOrderMark removes the mark that Windows tools write.
func trimByteOrderMark(data []byte) []byte { return bytes.TrimPrefix(data, []byte("\uFEFF")) }
