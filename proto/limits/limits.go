// Package limits holds Doyen's documented limits and defaults, and validates input against them.
// The SDK, the gateway and the authority all use it, so an invalid call is rejected as early as
// possible. It has no I/O. It is not stable API.
package limits

import (
	"cmp"
	"math"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/resource"
)

// Limits on sizes, counts and numeric values.
const (
	NameBytes     = 256
	ValueBytes    = 4 << 10 // a checkpoint, or a lock's value
	KeyBytes      = 8 << 10 // a key sent to Locate
	DetailBytes   = 256     // a handler's error, in history
	CommandBytes  = 16 << 10
	MessageBytes  = 1 << 20 // any message or log entry
	MaxPartitions = 100_000 // in one group
	MaxWorkers    = 8_000   // in one group; a slot then packs into two bytes
	MaxLabels     = 16
	MaxGroupUIDs  = 16 // of deleted groups, in one Membership
	MinWeight     = 0.001
	MaxWeight     = 1_000_000
	MaxEpoch      = 1<<53 - 1
	MaxLoad       = 1e100 // keeps sums and squares of loads finite
	MaxLoadRows   = 800   // in one ReportLoad, which then fits in CommandBytes
)

// maxSpecBytes exceeds the size of a spec with maximum-length names and labels.
const maxSpecBytes = 8 << 10

// UnorderedRequest is the bit that marks a request id as a hash instead of a sequence number.
const UnorderedRequest uint64 = 1 << 63

// NoGroupUID is a uid that no group has.
const NoGroupUID uint64 = math.MaxUint64

// Limits and defaults for durations.
const (
	MinTTL         = time.Second
	DefaultTTL     = 5 * time.Second
	DefaultMaxTTL  = time.Minute
	AbsoluteMaxTTL = time.Hour // the upper bound of --max-ttl
	MaxDelay       = 24 * time.Hour
	// MaxExtraHedgeDelay bounds a gateway's addition to its clients' hedge delay.
	MaxExtraHedgeDelay = 1500 * time.Millisecond

	DefaultHandoffTimeout = 20 * time.Second
	DefaultRebalanceDelay = 500 * time.Millisecond
	DefaultRolloutDelay   = 30 * time.Second
)

func newInvalidError(format string, args ...any) error {
	return errs.New(pb.Code_INVALID, format, args...)
}

func newLimitError(format string, args ...any) error { return errs.New(pb.Code_LIMIT, format, args...) }

// ValidateName checks the name of a lock, group, worker or session.
func ValidateName(fieldName, name string) error {
	if name == "" {
		return newInvalidError("the %s is empty; give 1 to %d bytes", fieldName, NameBytes)
	}
	if len(name) <= NameBytes && strings.Contains(name, "#") {
		return newInvalidError("the %s %q contains '#', which is kept for partitions (GROUP#N, counted from 0); choose another", fieldName, name)
	}
	return ValidateText(fieldName, name)
}

// ValidateText checks that text is UTF-8 of at most NameBytes, with no control character. It may be empty.
func ValidateText(fieldName, text string) error {
	if len(text) > NameBytes {
		return newLimitError("the %s has %d bytes; shorten it to the limit of %d", fieldName, len(text), NameBytes)
	}
	if !utf8.ValidString(text) {
		return newInvalidError("the %s %q is not UTF-8; re-encode it", fieldName, text)
	}
	if strings.ContainsFunc(text, unicode.IsControl) {
		return newInvalidError("the %s %q contains a control character; remove it", fieldName, text)
	}
	return nil
}

// ValidateResource checks a lock's name, GROUP#N or GROUP#NAME.
func ValidateResource(text string) error {
	name, partition, isPartition := resource.Split(text)
	if !isPartition {
		return ValidateName("resource name", name)
	}
	return cmp.Or(ValidateName("group name", name), ValidatePartitionName(partition))
}

// ValidateValue checks the size of a checkpoint or a lock's value.
func ValidateValue(fieldName string, value []byte) error {
	if len(value) > ValueBytes {
		return newLimitError("the %s has %d bytes; the limit is %d (4 KiB), so store it elsewhere and keep a reference", fieldName, len(value), ValueBytes)
	}
	return nil
}

// ValidateTTL checks that ttl is between MinTTL and maxTTL.
func ValidateTTL(ttl, maxTTL time.Duration) error {
	if ttl < MinTTL {
		return newInvalidError("the TTL %v is too short; use at least %v", ttl, MinTTL)
	}
	if ttl > maxTTL {
		return errs.New(pb.Code_LIMIT, "the TTL %v is above the limit of %v; use a shorter one (the core's maximum TTL sets the limit for leases)", ttl, maxTTL).WithCause(pb.Cause_CAUSE_TTL_ABOVE_LIMIT)
	}
	return nil
}

// ValidatePartitionCount checks that n is at most MaxPartitions.
func ValidatePartitionCount(n uint32) error {
	if n > MaxPartitions {
		return newLimitError("%d partitions is above the limit of %d in a group; use fewer", n, MaxPartitions)
	}
	return nil
}

func validateDelay(fieldName string, d *durationpb.Duration, minDelay time.Duration) error {
	if d != nil && (d.AsDuration() < minDelay || d.AsDuration() > MaxDelay) {
		return newInvalidError("the %s %v is out of range; use %v to %v", fieldName, d.AsDuration(), minDelay, MaxDelay)
	}
	return nil
}

func validateLabels(list []string) error {
	if len(list) > MaxLabels {
		return newLimitError("%d labels is above the limit of %d; use fewer", len(list), MaxLabels)
	}
	for _, label := range list {
		if err := ValidateName("label", label); err != nil {
			return err
		}
	}
	return nil
}

// ValidateGroupSpec checks the fields of spec for a group of the given mode.
func ValidateGroupSpec(spec *pb.GroupSpec, mode pb.Mode) error {
	if spec.GetQuorum() > 0 && mode != pb.Mode_TOLERANT {
		return newInvalidError("a fenced group takes no quorum, because the core's majority already decides which side carries on; drop the quorum or use tolerant mode")
	}
	if spec.GetNamed() && spec.GetPartitions() != 0 {
		return newInvalidError("a named group takes no partition count, and %d was given; drop the count and add partitions by name", spec.GetPartitions())
	}
	return cmp.Or(
		ValidatePartitionCount(spec.GetPartitions()),
		validateLabels(spec.GetRequire()),
		validateDelay("hand-off timeout", spec.GetHandoffTimeout(), time.Second),
		validateDelay("rebalance delay", spec.GetRebalanceDelay(), 0),
		validateDelay("return delay", spec.GetReturnDelay(), 0),
		validateDelay("rollout delay", spec.GetRolloutDelay(), 0),
		ValidateSize("group's spec", spec, maxSpecBytes),
	)
}

// ValidateWeight checks that weight is between MinWeight and MaxWeight.
func ValidateWeight(weight float64) error {
	if math.IsNaN(weight) || weight < MinWeight || weight > MaxWeight {
		return newInvalidError("the weight %v is out of range; use a number from %v to %d", weight, MinWeight, MaxWeight)
	}
	return nil
}

// ValidateLoad checks that load is between 0 and MaxLoad.
func ValidateLoad(load float64) error {
	switch {
	case math.IsNaN(load) || math.IsInf(load, 0):
		return newInvalidError("the load %v is not finite; report a number from 0 to %g", load, MaxLoad)
	case load < 0:
		return newInvalidError("the load %v is negative; report a number from 0 to %g", load, MaxLoad)
	case load > MaxLoad:
		return newInvalidError("the load %v is above the limit of %g; report it in a larger unit", load, MaxLoad)
	}
	return nil
}

// ValidateWorkerSpec checks the fields and the encoded size of spec.
func ValidateWorkerSpec(spec *pb.WorkerSpec) error {
	if spec != nil && spec.Weight != nil {
		if err := ValidateWeight(*spec.Weight); err != nil {
			return err
		}
	}
	return cmp.Or(
		ValidateName("worker name", spec.GetName()),
		ValidateText("address", spec.GetAddress()),
		ValidateText("zone", spec.GetZone()),
		ValidateText("revision", spec.GetRevision()),
		validateLabels(spec.GetLabels()),
		validateDelay("prepare timeout", spec.GetPrepareTimeout(), 0),
		ValidateSize("worker's spec", spec, maxSpecBytes),
		rejectUnknownFields(spec),
	)
}

// rejectUnknownFields rejects unknown protobuf fields. A worker's spec is stored as received, and the stream
// decoder accepts unknown fields that the snapshot decoder would reject.
func rejectUnknownFields(spec *pb.WorkerSpec) error {
	if len(spec.ProtoReflect().GetUnknown()) > 0 {
		return newInvalidError("the worker's spec has fields that this server does not know; upgrade the servers before their clients")
	}
	return nil
}

// ValidateSize checks a message's encoded size against limit. Unknown fields pass every other check, and
// would still be written to the log, watches and snapshots.
func ValidateSize(fieldName string, m interface{ SizeVT() int }, limit int) error {
	if n := m.SizeVT(); n > limit {
		return newLimitError("the %s has %d bytes; the limit is %d, so send less", fieldName, n, limit)
	}
	return nil
}

// ValidateWatch checks a watch's topic.
func ValidateWatch(w *pb.WatchRequest) error {
	switch {
	case (w.Group == "") == (w.Lock == ""):
		return newInvalidError("a watch needs either a group or a lock; name one")
	case w.Group != "":
		return ValidateName("group name", w.Group)
	case w.Mode == pb.Mode_TOLERANT:
		return newInvalidError("locks are always fenced; leave the mode out")
	}
	return ValidateName("lock name", w.Lock)
}
