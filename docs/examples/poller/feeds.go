package main

import (
	"bufio"
	"errors"
	"io"
	"math"
	"os"
	"strings"
)

const maxBatchLength = 1000

// feedDirectory stands for the service that is polled. Its cursors are byte offsets.
type feedDirectory string

func (d feedDirectory) listTenants() (tenants []string, _ error) {
	entries, err := os.ReadDir(string(d))
	for _, entry := range entries {
		if tenant, isFeed := strings.CutSuffix(entry.Name(), ".log"); isFeed {
			tenants = append(tenants, tenant)
		}
	}
	return tenants, err
}

// readEvents returns up to maxBatchLength complete lines after cursor.
func (d feedDirectory) readEvents(tenant string, cursor int64) (events []string, nextCursor int64, _ error) {
	file, err := os.OpenInRoot(string(d), tenant+".log")
	if errors.Is(err, os.ErrNotExist) { // the tenant's removal is pending
		return nil, cursor, nil
	} else if err != nil {
		return nil, cursor, err
	}
	defer file.Close()
	reader := bufio.NewReader(io.NewSectionReader(file, cursor, math.MaxInt64-cursor))
	for len(events) < maxBatchLength {
		line, err := reader.ReadString('\n')
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, cursor, err
		}
		events, cursor = append(events, strings.TrimSuffix(line, "\n")), cursor+int64(len(line))
	}
	return events, cursor, nil
}
