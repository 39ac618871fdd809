package nameset

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

// newMemoryEditor returns an editor of rows, which maps each name to whether its removal is pending.
func newMemoryEditor(t *testing.T, rows map[string]bool) Editor {
	requestIDs := map[string]bool{}
	checkCommand := func(c *pb.Command, requestID string) {
		if err := command.Validate(c, pb.Mode_FENCED); err != nil || requestIDs[requestID] {
			t.Errorf("the command with request id %q is a duplicate or invalid: %v", requestID, err)
		}
		requestIDs[requestID] = true
	}
	return Editor{
		Group: &pb.Group{Name: strings.Repeat("g", limits.NameBytes), Uid: limits.NoGroupUID, Spec: &pb.GroupSpec{Named: true}},
		ListOwners: func(context.Context, *pb.ListOwnersRequest) (*pb.ListOwnersResponse, error) {
			page := new(pb.ListOwnersResponse)
			for name, isRemoving := range rows {
				page.Owners = append(page.Owners, &pb.Owner{Name: name, Removing: isRemoving})
			}
			return page, nil
		},
		AddPartitions: func(_ context.Context, req *pb.AddPartitionsRequest) (*pb.ChangePartitionsResponse, error) {
			checkCommand(&pb.Command{Op: &pb.Command_AddPartitions{AddPartitions: req}}, req.RequestId)
			for _, name := range req.Names {
				rows[name] = false
			}
			return &pb.ChangePartitionsResponse{Added: uint32(len(req.Names))}, nil
		},
		RemovePartitions: func(_ context.Context, req *pb.RemovePartitionsRequest) (*pb.ChangePartitionsResponse, error) {
			checkCommand(&pb.Command{Op: &pb.Command_RemovePartitions{RemovePartitions: req}}, req.RequestId)
			for _, name := range req.Names {
				delete(rows, name)
			}
			return &pb.ChangePartitionsResponse{Removed: uint32(len(req.Names))}, nil
		},
	}
}

func TestSyncSendsOnlyDifferenceAndPendingRemovals(t *testing.T) {
	rows := map[string]bool{"kept": false, "removing": true, "obsolete": false}
	response, err := newMemoryEditor(t, rows).Sync(t.Context(), []string{"new", "kept\r", "", "new", "removing"}, false)
	if expected := map[string]bool{"kept": false, "removing": false, "new": false}; err != nil || response.Added != 2 || response.Removed != 1 || !maps.Equal(rows, expected) {
		t.Errorf("got %v, %v and the rows %v; expected 2 added, 1 removed and %v", response, err, rows, expected)
	}
}

func TestSyncSplitsLongListsIntoValidCommands(t *testing.T) {
	rows := map[string]bool{}
	editor := newMemoryEditor(t, rows)
	for _, width := range []int{limits.NameBytes, 4} {
		names := make([]string, 5000)
		for i := range names {
			names[i] = fmt.Sprintf("%0*d", width, i)
		}
		if _, err := editor.Sync(t.Context(), names, false); err != nil || !slices.Equal(slices.Sorted(maps.Keys(rows)), names) {
			t.Errorf("width %d: got %d rows and %v; expected %d", width, len(rows), err, len(names))
		}
	}
}

func TestSyncRefusesInvalidListWithoutChange(t *testing.T) {
	rows := map[string]bool{"kept": false}
	editor := newMemoryEditor(t, rows)
	for _, names := range [][]string{nil, {" ", ""}, {"new", "a#b"}, {"new", "a\tb"}} {
		if _, err := editor.Sync(t.Context(), names, false); errs.GetCode(err) != pb.Code_INVALID || !maps.Equal(rows, map[string]bool{"kept": false}) {
			t.Errorf("Sync(%q) returned %v and left %v; expected INVALID and no change", names, err, rows)
		}
	}
	if _, err := editor.Sync(t.Context(), nil, true); err != nil || len(rows) != 0 {
		t.Errorf("an allowed empty list returned %v and left %v", err, rows)
	}
	editor.Group.Spec = &pb.GroupSpec{Partitions: 4}
	if _, err := editor.Sync(t.Context(), []string{"new"}, false); errs.GetCode(err) != pb.Code_CONFLICT {
		t.Errorf("a hashed group returned %v; expected CONFLICT", err)
	}
}

func TestSyncWithRangeChangesOnlyNamesInRange(t *testing.T) {
	rows := map[string]bool{"a": false, "b": false, "c": false, "d": false}
	editor := newMemoryEditor(t, rows)
	editor.Range = Range{From: "b", Before: "d"}
	if _, err := editor.Sync(t.Context(), []string{"b2", "d"}, false); errs.GetCode(err) != pb.Code_INVALID {
		t.Errorf("a name outside the range returned %v; expected INVALID", err)
	}
	_, err := editor.Sync(t.Context(), []string{"b2"}, false)
	if actual, expected := slices.Sorted(maps.Keys(rows)), []string{"a", "b2", "d"}; err != nil || !slices.Equal(actual, expected) {
		t.Errorf("got %v, %v; expected %v", actual, err, expected)
	}
}

func TestSyncAtLimitWaitsForReleasesUntilTimeout(t *testing.T) {
	for releaseDelay, expected := range map[time.Duration]pb.Code{time.Second: pb.Code_CODE_UNSPECIFIED, time.Hour: pb.Code_LIMIT} {
		synctest.Test(t, func(t *testing.T) {
			editor := newMemoryEditor(t, map[string]bool{"obsolete": false})
			addPartitions, releaseTime := editor.AddPartitions, time.Now().Add(releaseDelay)
			editor.AddPartitions = func(ctx context.Context, req *pb.AddPartitionsRequest) (*pb.ChangePartitionsResponse, error) {
				if time.Now().Before(releaseTime) {
					return nil, errs.New(pb.Code_LIMIT, "the group is full")
				}
				return addPartitions(ctx, req)
			}
			if changes, err := editor.Sync(t.Context(), []string{"new"}, false); errs.GetCode(err) != expected || changes.Removed != 1 {
				t.Errorf("release after %v: got %v, %v; expected 1 removed and %v", releaseDelay, changes, err, expected)
			}
		})
	}
}
