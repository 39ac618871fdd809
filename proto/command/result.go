package command

import (
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// These results share one wire field, so each has a type of its own.
type (
	// IsCurrent is the result of Check: the epoch is the resource's current lease.
	IsCurrent bool
	// IsRecorded is the result of Once: the key is recorded.
	IsRecorded bool
	// WasReleased is the result of Release: the command ended a lease.
	WasReleased bool
	// WasKept is the result in an overlap notification: the merge kept the session's claim.
	WasKept bool
	// IsResumed is the result of a tolerant Open: the session exists at the incarnation that Open names.
	IsResumed bool
)

// Result is a boolean result of a command.
type Result interface {
	IsCurrent | IsRecorded | WasReleased | WasKept | IsResumed
}

// NewReply returns a reply that carries result.
func NewReply[R Result](result R) *pb.Reply { return &pb.Reply{ResultBit: bool(result)} }

// GetResult returns the result of kind R in reply, or false if reply is nil.
func GetResult[R Result](reply *pb.Reply) bool { return reply.GetResultBit() }
