// Package errs is the error type that is sent over Doyen's connections. Its code
// is preserved through gRPC, so errors.Is works in the caller. The package has no
// state or I/O. It is not stable API: applications use the errors of
// package client.
package errs

import (
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// Error is a failure with a code that tells the caller how to react.
type Error struct {
	Code     pb.Code
	Message  string
	Holder   string   // with HELD, the holder's name
	Resource string   // with HELD and OVERDUE, the lock
	Epoch    uint64   // with HELD and OVERDUE, the epoch if the caller's session holds the lock
	Cause    pb.Cause // if set, Message ends with "; " and the next step
}

// New returns an error whose message gives the cause and the next step.
func New(code pb.Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// WithCause sets e.Cause and returns e.
func (e *Error) WithCause(cause pb.Cause) *Error {
	e.Cause = cause
	return e
}

func (e *Error) Error() string { return e.Message }

// Is matches a target Error by its cause if it has one, and otherwise by its code.
func (e *Error) Is(target error) bool {
	other, ok := target.(*Error)
	if ok && other.Cause != pb.Cause_CAUSE_UNSPECIFIED {
		return other.Cause == e.Cause
	}
	return ok && other.Code == e.Code
}

// Proto returns the error's wire form.
func (e *Error) Proto() *pb.Error {
	return &pb.Error{Code: e.Code, Message: e.Message, Holder: e.Holder, Resource: e.Resource, Epoch: e.Epoch, CauseCode: e.Cause}
}

// Reply returns the error as a stream reply with the given call id.
func (e *Error) Reply(call uint64) *pb.Reply {
	return &pb.Reply{Call: call, Body: &pb.Reply_Error{Error: e.Proto()}}
}

// grpcCodes maps error codes to gRPC codes, from which the HTTP API derives its status: AlreadyExists and
// Aborted are 409.
var grpcCodes = map[pb.Code]codes.Code{
	pb.Code_INVALID:         codes.InvalidArgument,
	pb.Code_NOT_FOUND:       codes.NotFound,
	pb.Code_DENIED:          codes.PermissionDenied,
	pb.Code_UNAVAILABLE:     codes.Unavailable,
	pb.Code_CONFLICT:        codes.Aborted,
	pb.Code_HELD:            codes.AlreadyExists,
	pb.Code_SESSION_EXPIRED: codes.NotFound,
	pb.Code_STALE_EPOCH:     codes.Aborted,
	pb.Code_OUTCOME_UNKNOWN: codes.DeadlineExceeded,
	pb.Code_OVERLOADED:      codes.ResourceExhausted,
	pb.Code_LIMIT:           codes.OutOfRange,
	pb.Code_FINISHED:        codes.Aborted,
	pb.Code_OVERDUE:         codes.Aborted,
	pb.Code_NO_CORE:         codes.FailedPrecondition,
}

// GRPCStatus lets a handler return the error without conversion.
func (e *Error) GRPCStatus() *status.Status {
	code, known := grpcCodes[e.Code]
	if !known {
		code = codes.Unknown
	}
	baseStatus := status.New(code, e.Message)
	detailed, err := baseStatus.WithDetails(e.Proto())
	if err != nil {
		return baseStatus
	}
	return detailed
}

// FromReply returns the error that a reply carries, or nil.
func FromReply(r *pb.Reply) error {
	if e := r.GetError(); e != nil {
		return fromProto(e)
	}
	return nil
}

func fromProto(e *pb.Error) *Error {
	return &Error{Code: e.Code, Message: e.Message, Holder: e.Holder, Resource: e.Resource, Epoch: e.Epoch, Cause: e.CauseCode}
}

// FromRPC extracts the Error from a failed gRPC call. A transport failure becomes
// UNAVAILABLE, and a non-gRPC error is returned unchanged.
func FromRPC(err error) error {
	if err == nil || GetCode(err) != pb.Code_CODE_UNSPECIFIED {
		return err
	}
	st, ok := status.FromError(err)
	if !ok {
		return err
	}
	for _, detail := range st.Details() {
		if e, ok := detail.(*pb.Error); ok {
			return fromProto(e)
		}
	}
	code := pb.Code_UNAVAILABLE
	switch st.Code() {
	case codes.PermissionDenied, codes.Unauthenticated:
		code = pb.Code_DENIED
	case codes.InvalidArgument:
		code = pb.Code_INVALID
	}
	return &Error{Code: code, Message: grpcPrefixRemover.Replace(st.Message())}
}

// grpcPrefixRemover strips the prefixes and quotes that gRPC adds to a dial error.
var grpcPrefixRemover = strings.NewReplacer(`connection error: desc = "`, "", "transport: Error while dialing: ", "", "transport: ", "", `\"`, `'`, `"`, "")

// GetCode returns the code of the Error in err's chain, or CODE_UNSPECIFIED.
func GetCode(err error) pb.Code {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return pb.Code_CODE_UNSPECIFIED
}

// FromError returns err as an Error. An error that has no code becomes UNAVAILABLE.
func FromError(err error) *Error {
	if e, ok := errors.AsType[*Error](FromRPC(err)); ok {
		return e
	}
	return &Error{Code: pb.Code_UNAVAILABLE, Message: err.Error()}
}

// IsTransient reports whether the same call may succeed if it is repeated.
func IsTransient(err error) bool {
	code := GetCode(err)
	return code == pb.Code_UNAVAILABLE || code == pb.Code_OVERLOADED || code == pb.Code_OUTCOME_UNKNOWN
}
