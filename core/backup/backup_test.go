package backup_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/doyen/doyen/core/backup"
)

var header = backup.Header{Cluster: "shop", ClusterID: "abc", Taken: time.Unix(1_800_000_000, 0).UTC(), Format: 1}

func newProducer(data []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}
}

func encodeBackup(t testing.TB, state []byte) []byte {
	t.Helper()
	var out bytes.Buffer
	if err := backup.Write(&out, header, newProducer(state)); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

func TestReadRoundTripsStateOfAnySize(t *testing.T) {
	for _, size := range []int{0, 1, 256 << 10, 1<<20 + 7} {
		state := bytes.Repeat([]byte("0123456"), size/7+1)[:size]
		data := encodeBackup(t, state)
		var actual bytes.Buffer
		info, err := backup.Read(bytes.NewReader(data), &actual)
		if err != nil || info.Header != header || info.Size != int64(len(data)) || !bytes.Equal(actual.Bytes(), state) {
			t.Errorf("%d bytes: read %d, %+v, %v", size, actual.Len(), info, err)
		}
	}
}

func TestVerifyReportsTruncationAtEveryOffset(t *testing.T) {
	data := encodeBackup(t, []byte("state"))
	for n := range data {
		if _, err := backup.Verify(bytes.NewReader(data[:n])); !errors.Is(err, backup.ErrTruncated) {
			t.Errorf("truncated at %d: %v", n, err)
		}
	}
}

func TestVerifyRejectsEveryFlippedBit(t *testing.T) {
	data := encodeBackup(t, []byte("state"))
	for bit := range 8 * len(data) {
		corrupted := bytes.Clone(data)
		corrupted[bit/8] ^= 1 << (bit % 8)
		if _, err := backup.Verify(bytes.NewReader(corrupted)); err == nil {
			t.Errorf("bit %d was not detected", bit)
		}
	}
}

func TestVerifyReturnsSpecificErrors(t *testing.T) {
	valid := encodeBackup(t, []byte("state"))
	for expected, data := range map[error][]byte{
		backup.ErrForeign: []byte("PK\x03\x04"),
		backup.ErrNewer:   append([]byte("DOYENBAK\x00\x00\x00\x02"), valid[12:]...),
		backup.ErrCorrupt: append(bytes.Clone(valid), 0),
	} {
		if _, err := backup.Verify(bytes.NewReader(data)); !errors.Is(err, expected) {
			t.Errorf("got %v, expected %v", err, expected)
		}
	}
}

func TestSaveFailureKeepsEarlierBackup(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "backup")
	valid := encodeBackup(t, []byte("state"))
	if _, err := backup.Save(path, newProducer(valid)); err != nil {
		t.Fatal(err)
	}
	if _, err := backup.Save(path, newProducer(valid[:len(valid)-1])); !errors.Is(err, backup.ErrTruncated) {
		t.Fatalf("saving a truncated stream: %v", err)
	}
	stored, _ := os.ReadFile(path)
	entries, _ := os.ReadDir(dir)
	if !bytes.Equal(stored, valid) || len(entries) != 1 {
		t.Fatalf("the directory holds %v, and the backup %d bytes", entries, len(stored))
	}
	if stat, _ := os.Stat(path); stat.Mode().Perm() != 0o600 {
		t.Errorf("mode %v", stat.Mode())
	}
}

func FuzzRead(f *testing.F) {
	f.Add(encodeBackup(f, []byte("state")))
	f.Add([]byte("DOYENBAK\x00\x00\x00\x01\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var state bytes.Buffer
		info, err := backup.Read(bytes.NewReader(data), &state)
		switch {
		case state.Len() > len(data):
			t.Fatalf("%d bytes gave %d of state", len(data), state.Len())
		case err == nil && info.Size != int64(len(data)):
			t.Fatalf("accepted %d of %d bytes", info.Size, len(data))
		case err != nil && !errors.Is(err, backup.ErrForeign) && !errors.Is(err, backup.ErrNewer) &&
			!errors.Is(err, backup.ErrTruncated) && !errors.Is(err, backup.ErrCorrupt):
			t.Fatalf("unclassified error: %v", err)
		}
	})
}
