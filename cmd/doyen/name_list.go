package main

import (
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

// maxNameListBytes is above the size of limits.MaxPartitions names of the maximum length.
const maxNameListBytes = 64 << 20

// readNameList returns the distinct names in input, which has one on each line. It is UTF-8, or UTF-16
// with a byte order mark. An error names sourceName and the line.
func readNameList(input io.Reader, sourceName string) ([]string, error) {
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(input, unicode.BOMOverride(transform.Nop)), maxNameListBytes+1))
	if err != nil {
		return nil, usageErrorf("cannot read the list of names: %v", err)
	}
	if len(data) > maxNameListBytes {
		return nil, usageErrorf("%s is above the limit of %d MiB; a group has at most %d names", sourceName, maxNameListBytes>>20, limits.MaxPartitions)
	}
	lineNumber := 0
	for line := range strings.Lines(string(data)) {
		lineNumber++
		if err := limits.ValidatePartitionNames(resource.ParseNameList(line)); err != nil {
			return nil, fmt.Errorf("%s, line %d: %w", sourceName, lineNumber, err)
		}
	}
	return resource.ParseNameList(string(data)), nil
}
