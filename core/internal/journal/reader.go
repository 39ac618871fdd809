package journal

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/doyen/doyen/core/internal/storage"
)

// maxGenerationDistance separates later generations of one journal from the random generations of another.
const maxGenerationDistance = 1 << 24

// maxJournalAge bounds the generations of one journal: at 1,000 segments a second, it lasts 34 years.
const maxJournalAge = 1 << 40

// Contents holds the live records of a journal.
type Contents struct {
	Payloads [][]byte
	// HasTornRecord is true if an incomplete last record was discarded.
	HasTornRecord bool
}

// Read returns the records of firstGeneration and its successor from the journal in directory. It changes no
// file. Corruption is reported as storage.ErrCorrupt.
func Read(directory string, firstGeneration uint64) (Contents, error) {
	var files [2][]byte
	for i, name := range FileNames {
		var err error
		if files[i], err = os.ReadFile(filepath.Join(directory, name)); errors.Is(err, fs.ErrNotExist) {
			return Contents{}, storage.NewCorruptionError("%s is missing", name)
		} else if err != nil {
			return Contents{}, storage.NewAccessError(err)
		}
	}
	return decodeFiles(files, firstGeneration)
}

func decodeFiles(files [2][]byte, firstGeneration uint64) (contents Contents, err error) {
	var segments [2]segment
	for i := range segments {
		generation := firstGeneration + uint64(i)
		if segments[i], err = decodeSegment(files[generation%2], generation); err != nil {
			return Contents{}, storage.NewCorruptionError("%s: %v", FileNames[generation%2], err)
		}
	}
	first, second := segments[0], segments[1]
	if second.hasHeader && first.size != second.previousSegmentSize {
		return Contents{}, storage.NewCorruptionError("%s: its valid records end at offset %d, expected %d", FileNames[firstGeneration%2], first.size, second.previousSegmentSize)
	}
	return Contents{append(first.payloads, second.payloads...), first.hasTornRecord || second.hasTornRecord}, nil
}

type segment struct {
	payloads            [][]byte
	size                int  // the end offset of the last valid record
	hasHeader           bool // at least one header of this generation is valid
	hasTornRecord       bool
	previousSegmentSize int
}

// decodeSegment examines every block of file, to find any record that follows an invalid one.
func decodeSegment(file []byte, generation uint64) (s segment, err error) {
	if len(file) < initialFileSize {
		return s, fmt.Errorf("it has %d bytes, expected at least %d", len(file), initialFileSize)
	}
	label, isValid := decodeHeader(file, 0)
	if age := generation - label.generation; !isValid || age%2 != 0 || age >= maxJournalAge {
		return s, fmt.Errorf("its label is invalid, or does not belong to %s", storage.LogFile)
	}
	s.size = labelSize
	for offset := labelSize; offset < len(file); offset = max(offset+BlockSize, s.size) {
		h, isValid := decodeHeader(file, offset)
		switch distance := h.generation - generation; {
		case !isValid || distance >= maxGenerationDistance: // zeros, a payload or a stale record
			continue
		case distance > 0:
			return s, fmt.Errorf("the record at offset %d is %d generations newer than %s", offset, distance, storage.LogFile)
		case offset != s.size:
			return s, fmt.Errorf("the record at offset %d is invalid, and is followed by a record at offset %d", s.size, offset)
		case len(file) < int(h.minFileSize):
			return s, fmt.Errorf("it has %d bytes, expected at least %d", len(file), h.minFileSize)
		}
		payload, isValid := h.decodePayload(file)
		s.hasHeader, s.hasTornRecord, s.previousSegmentSize = true, !isValid, int(h.previousSegmentSize)
		if isValid {
			s.payloads, s.size = append(s.payloads, payload), offset+computeRecordSize(len(payload))
		}
	}
	return s, nil
}
