package limits

import (
	"slices"
	"strings"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/resource"
)

func TestPlanSyncDiffsCleanedNames(t *testing.T) {
	added, removed, err := PlanSync([]string{"a", "b"}, []string{"b\r", "", "c", " c"}, false)
	if err != nil || !slices.Equal(added, []string{"c"}) || !slices.Equal(removed, []string{"a"}) {
		t.Errorf("got added %q, removed %q and error %v", added, removed, err)
	}
}

func TestPlanSyncRefusesEmptyOrInvalidList(t *testing.T) {
	current, blank := []string{"a"}, []string{"", " ", "\uFEFF"}
	if _, _, err := PlanSync(current, blank, false); err == nil || errs.FromError(err).Cause != pb.Cause_CAUSE_EMPTY_NAME_LIST {
		t.Errorf("a blank list gave %v", err)
	}
	if _, removed, err := PlanSync(current, blank, true); err != nil || !slices.Equal(removed, current) {
		t.Errorf("an allowed blank list removed %q, with error %v", removed, err)
	}
	if _, removed, err := PlanSync(current, []string{"b", "c#d"}, false); removed != nil || err == nil || !strings.Contains(err.Error(), `"c#d"`) {
		t.Errorf("an invalid name removed %q, with error %v", removed, err)
	}
}

func TestChunkNamesKeepsOrderWithinLimits(t *testing.T) {
	names := slices.Concat(slices.Repeat([]string{"a"}, 2*NameBatchLength+1), slices.Repeat([]string{strings.Repeat("b", NameBytes)}, 2000))
	var joined []string
	for batch := range ChunkNames(names) {
		if size := (&pb.AddPartitionsRequest{Names: batch}).SizeVT(); len(batch) > NameBatchLength || size > NameBatchBytes+NameBytes+EncodedNameOverhead {
			t.Errorf("a batch has %d names in %d bytes", len(batch), size)
		}
		joined = append(joined, batch...)
	}
	if !slices.Equal(joined, names) {
		t.Errorf("the batches have %d of %d names", len(joined), len(names))
	}
}

// FuzzNameList checks that a listing of valid names parses to the same names, so that syncing it changes nothing.
func FuzzNameList(f *testing.F) {
	f.Add("\uFEFFa\r\n\r\n b \nb\nc#\n\xff\n")
	f.Fuzz(func(t *testing.T, text string) {
		names := slices.DeleteFunc(resource.ParseNameList(text), func(name string) bool { return ValidatePartitionName(name) != nil })
		added, removed, err := PlanSync(names, resource.ParseNameList(strings.Join(names, "\r\n")), true)
		if len(added)+len(removed) > 0 || err != nil {
			t.Errorf("%q: got added %q, removed %q and error %v", names, added, removed, err)
		}
	})
}
