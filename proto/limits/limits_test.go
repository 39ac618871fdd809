package limits

import (
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

const (
	codeOK      = pb.Code_CODE_UNSPECIFIED
	codeInvalid = pb.Code_INVALID
)

func TestWatchRequiresExactlyOneTopic(t *testing.T) {
	for w, expected := range map[*pb.WatchRequest]pb.Code{
		{Group: "g", Mode: pb.Mode_TOLERANT}: codeOK, {Lock: "x"}: codeOK,
		{}: codeInvalid, {Group: "g", Lock: "x"}: codeInvalid, {Group: "g#1"}: codeInvalid, {Lock: "x", Mode: pb.Mode_TOLERANT}: codeInvalid,
	} {
		if err := ValidateWatch(w); errs.GetCode(err) != expected {
			t.Errorf("%v: got %v, expected %v", w, err, expected)
		}
	}
}
