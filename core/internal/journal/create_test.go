package journal

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/doyen/doyen/core/filesystem/powerloss"
)

func TestCreateMakesEarlierDirectoryChangesDurableFirst(t *testing.T) {
	for seed := range uint64(32) {
		directory, fileSystem := t.TempDir(), powerloss.New(seed)
		markerPath := filepath.Join(directory, "marker")
		if err := fileSystem.ReplaceFile(markerPath, nil); err != nil {
			t.Fatal(err)
		}
		fileSystem.ScheduleOutage(5)
		if _, err := Create(fileSystem, directory, 1<<20); !errors.Is(err, powerloss.ErrPowerOff) {
			t.Fatalf("Create returned %v, expected an outage", err)
		}
		if err := fileSystem.DiscardUnsynced(powerloss.TotalLoss); err != nil {
			t.Fatal(err)
		}
		if _, err := os.Stat(markerPath); err != nil {
			t.Fatalf("seed %d: Create wrote a label before the marker was durable: %v", seed, err)
		}
	}
}
