package limits

import (
	"iter"
	"strings"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/resource"
)

// Limits on the names in one AddPartitions or RemovePartitions command.
const (
	NameBatchLength = 4096
	NameBatchBytes  = 128 << 10
)

// EncodedNameOverhead is the most that the encoding of a list adds to the length of each name.
const EncodedNameOverhead = 3

// ValidatePartitionName checks the name of a partition of a named group.
func ValidatePartitionName(name string) error {
	if len(name) <= NameBytes && strings.Contains(name, "#") {
		return newInvalidError("the partition name %q contains '#', which separates it from its group (GROUP#NAME); choose another", name)
	}
	if err := ValidateName("partition name", name); err != nil {
		return err
	}
	if resource.TrimName(name) != name { // such a name could not be listed in a file
		return newInvalidError("the partition name %q starts or ends with white space; remove it", name)
	}
	return nil
}

// ValidatePartitionNames returns the error of the first invalid element of names.
func ValidatePartitionNames(names []string) error {
	for _, name := range names {
		if err := ValidatePartitionName(name); err != nil {
			return err
		}
	}
	return nil
}

// ChunkNames yields consecutive batches of names, each of which fits in one command.
func ChunkNames(names []string) iter.Seq[[]string] {
	return func(yield func([]string) bool) {
		for remaining := names; len(remaining) > 0; {
			count := 0
			for size := 0; count < min(len(remaining), NameBatchLength) && size < NameBatchBytes; count++ {
				size += len(remaining[count]) + EncodedNameOverhead
			}
			if !yield(remaining[:count:count]) {
				return
			}
			remaining = remaining[count:]
		}
	}
}

// PlanSync cleans and validates expected, and returns the names to add to and remove from a group that
// has current. It refuses an empty list unless allowEmpty is set.
func PlanSync(current, expected []string, allowEmpty bool) (added, removed []string, err error) {
	expected = resource.CleanNames(expected)
	if len(expected) == 0 && !allowEmpty {
		return nil, nil, errs.New(pb.Code_INVALID, "the list has no names, and a sync would remove every partition with its checkpoint; check the input, or allow an empty list").WithCause(pb.Cause_CAUSE_EMPTY_NAME_LIST)
	}
	if len(expected) > MaxPartitions {
		return nil, nil, newLimitError("%d names is above the limit of %d in a group; split them over more groups", len(expected), MaxPartitions)
	}
	if err := ValidatePartitionNames(expected); err != nil {
		return nil, nil, err
	}
	added, removed = resource.DiffNames(current, expected)
	return added, removed, nil
}
