package ledger

import (
	"bytes"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// newPopulatedGenerator returns a generator whose ledger has applied 40 random entries.
func newPopulatedGenerator(mode pb.Mode, seed uint64) *entryGenerator {
	c := newEntryGenerator(seed, New(mode))
	if seed%4 != 0 {
		c.l.format = Format
	}
	for range 40 {
		c.l.Apply(c.generateEntry())
	}
	return c
}

func selectMode(tolerant bool) pb.Mode {
	if tolerant {
		return pb.Mode_TOLERANT
	}
	return pb.Mode_FENCED
}

func FuzzEntry(f *testing.F) {
	for seed := range uint8(8) {
		tolerant := seed%2 == 0
		data, err := proto.Marshal(newPopulatedGenerator(selectMode(tolerant), uint64(seed)).generateEntry())
		if err != nil {
			f.Fatal(err)
		}
		f.Add(tolerant, seed, data)
	}
	f.Fuzz(func(t *testing.T, tolerant bool, seed uint8, data []byte) {
		entry := new(pb.Entry)
		if proto.Unmarshal(data, entry) != nil {
			return
		}
		r := newHarness(t, newPopulatedGenerator(selectMode(tolerant), uint64(seed)).l)
		// The log contains only validated commands and the authority's internal commands.
		entry.Commands = slices.DeleteFunc(entry.Commands, func(c *pb.Command) bool {
			isInternal := c.GetExpire() != nil || c.GetTimer() != nil || c.GetSetCosts() != nil || c.GetContact() != nil && tolerant
			return !isInternal && command.Validate(c, r.mode) != nil
		})
		for range 2 {
			r.applyEntry(entry)
			r.checkInvariants()
			r.assertReconciled()
		}
		for _, c := range entry.Commands {
			r.assertMessageSize(r.Read(c))
		}
		if !tolerant {
			newHarness(t, loadSnapshot(t, encodeSnapshot(t, r.Snapshot()))).checkInvariants()
		}
	})
}

func FuzzSnapshot(f *testing.F) {
	for seed := range uint64(4) {
		f.Add(seed, encodeSnapshot(f, newPopulatedGenerator(pb.Mode_FENCED, seed).l.Snapshot()))
	}
	f.Fuzz(func(t *testing.T, seed uint64, data []byte) {
		l, err := Load(bytes.NewReader(data))
		if err != nil {
			return
		}
		r, c := newHarness(t, l), newEntryGenerator(seed, l)
		r.runAllReads()
		for range 20 {
			r.applyEntry(c.generateEntry())
		}
		r.checkInvariants()
		restored, err := Recover(bytes.NewReader(data), 0, time.Second)
		if err != nil {
			t.Fatal(err)
		}
		if usage := loadSnapshot(t, encodeSnapshot(t, restored)).Usage(); usage.Sessions+usage.Locks+usage.Workers != 0 {
			t.Fatalf("a restore kept %+v", usage)
		}
	})
}

func TestLoadRejectsTruncatedOrNewerSnapshot(t *testing.T) {
	snapshot := newPopulatedGenerator(pb.Mode_FENCED, 1).l.Snapshot()
	snapshotData := encodeSnapshot(t, snapshot)
	for n := range len(snapshotData) {
		if _, err := Load(bytes.NewReader(snapshotData[:n])); err == nil {
			t.Fatalf("%d of %d bytes loaded", n, len(snapshotData))
		}
	}
	snapshot.header.Format = Format + 1
	if _, err := Load(bytes.NewReader(encodeSnapshot(t, snapshot))); err == nil || !strings.Contains(err.Error(), "use a newer") {
		t.Errorf("a newer format gave %v", err)
	}
}
