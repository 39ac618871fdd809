package errs

import (
	"errors"
	"fmt"
	"io"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestErrorRoundTripPreservesEveryCode(t *testing.T) {
	for number := range pb.Code_name {
		sent := &Error{Code: pb.Code(number), Message: "100% wrong", Holder: "a", Cause: pb.Cause_CAUSE_GROUP_NOT_FOUND}
		wire := status.Convert(sent)
		if (wire.Code() == codes.Unknown) != (sent.Code == pb.Code_CODE_UNSPECIFIED) {
			t.Errorf("%v maps to gRPC code %v", sent.Code, wire.Code())
		}
		for _, actual := range []error{FromRPC(status.ErrorProto(wire.Proto())), FromReply(sent.Reply(1)), fmt.Errorf("while testing: %w", sent)} {
			if *FromError(actual) != *sent || GetCode(actual) != sent.Code || !errors.Is(actual, &Error{Code: sent.Code}) || errors.Is(actual, &Error{Code: sent.Code + 1}) {
				t.Errorf("%+v was decoded as %+v", *sent, *FromError(actual))
			}
		}
	}
}

func TestFromRPCMapsTransportErrorsToCodes(t *testing.T) {
	for grpcCode, expected := range map[codes.Code]pb.Code{
		codes.Unavailable: pb.Code_UNAVAILABLE, codes.Internal: pb.Code_UNAVAILABLE, codes.InvalidArgument: pb.Code_INVALID,
		codes.Unauthenticated: pb.Code_DENIED, codes.PermissionDenied: pb.Code_DENIED,
	} {
		if actual := FromRPC(status.Error(grpcCode, "cause")); GetCode(actual) != expected || actual.Error() != "cause" {
			t.Errorf("%v became %v: %v", grpcCode, GetCode(actual), actual)
		}
	}
	if FromRPC(nil) != nil || FromReply(new(pb.Reply)) != nil || !errors.Is(FromRPC(io.EOF), io.EOF) || FromError(io.EOF).Code != pb.Code_UNAVAILABLE {
		t.Error("expected FromRPC to preserve a non-gRPC error, and Of to give it a code")
	}
}

func TestIsTransientMatchesOnlyRetryableCodes(t *testing.T) {
	retryable := map[pb.Code]bool{pb.Code_UNAVAILABLE: true, pb.Code_OVERLOADED: true, pb.Code_OUTCOME_UNKNOWN: true}
	for number := range pb.Code_name {
		if code := pb.Code(number); IsTransient(New(code, "")) != retryable[code] {
			t.Errorf("%v: expected transient = %v", code, retryable[code])
		}
	}
}
