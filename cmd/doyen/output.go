package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/term"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// jsonFlag selects JSON output instead of text.
type jsonFlag struct {
	JSON bool `help:"Print JSON."`
}

// writeResult prints value as JSON, or else one formatted line.
func (f jsonFlag) writeResult(w io.Writer, value any, format string, args ...any) error {
	if f.JSON {
		return writeJSON(w, value)
	}
	return writeLine(w, format, args...)
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// style is an ANSI SGR parameter.
type style string

const (
	bold   style = "1"
	red    style = "31"
	green  style = "32"
	yellow style = "33"
)

// apply wraps text in the style's escape sequences, if w is a terminal and colour is enabled.
func (s style) apply(w io.Writer, text string) string {
	if os.Getenv("NO_COLOR") != "" || os.Getenv("TERM") == "dumb" || !isTerminal(w) {
		return text
	}
	return "\x1b[" + string(s) + "m" + text + "\x1b[0m"
}

func writeJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// writeLine prints one formatted line, with control characters escaped.
func writeLine(w io.Writer, format string, args ...any) error {
	_, err := fmt.Fprintln(w, escapeControls(fmt.Sprintf(format, args...)))
	return err
}

// formatColumns aligns rows in columns. An empty cell becomes a dash, so that every row has the same
// field count.
func formatColumns(rows [][]string) string {
	var text bytes.Buffer
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = cmp.Or(escapeControls(cell), "-")
		}
		fmt.Fprintln(columns, strings.Join(row, "\t"))
	}
	_ = columns.Flush() // Writes to a bytes.Buffer cannot fail.
	return text.String()
}

// tableRow is one row of a listing. It is also encoded for --json.
type tableRow interface{ formatCells() []string }

// writeTable prints rows under header, which is a space-separated list of column titles. A column
// whose title ends in "?" is omitted if all of its cells are empty.
func writeTable[Row tableRow](w io.Writer, header string, rows []Row) error {
	cells := [][]string{strings.Fields(header)}
	for _, row := range rows {
		cells = append(cells, row.formatCells())
	}
	cells = dropEmptyColumns(cells)
	titles, body, _ := strings.Cut(formatColumns(cells), "\n")
	_, err := fmt.Fprint(w, bold.apply(w, titles), "\n", body)
	return err
}

// dropEmptyColumns applies writeTable's rule for optional columns to cells, whose first row has the titles.
func dropEmptyColumns(cells [][]string) [][]string {
	for column := len(cells[0]) - 1; column >= 0; column-- {
		var isOptional bool
		cells[0][column], isOptional = strings.CutSuffix(cells[0][column], "?")
		if isOptional && !slices.ContainsFunc(cells[1:], func(row []string) bool { return row[column] != "" }) {
			cells = mapSlice(cells, func(row []string) []string { return slices.Delete(row, column, column+1) })
		}
	}
	return cells
}

// writeParagraphTable is writeTable, followed by an empty line.
func writeParagraphTable[Row tableRow](w io.Writer, header string, rows []Row) error {
	return cmp.Or(writeTable(w, header, rows), writeLine(w, ""))
}

// writeList prints a listing as a table, or as one JSON array.
func writeList[Row tableRow](w io.Writer, format jsonFlag, header string, rows []Row) error {
	if format.JSON {
		return writeJSON(w, rows)
	}
	return writeTable(w, header, rows)
}

// mapSlice applies convert to each item of list. The result is never nil, so an empty result is
// encoded as [] in JSON.
func mapSlice[From, Row any](list []From, convert func(From) Row) []Row {
	rows := make([]Row, len(list))
	for i, item := range list {
		rows[i] = convert(item)
	}
	return rows
}

// ownershipToken is a lease's epoch or a claim's id. For a claim, Epoch is omitted, so that no script
// uses 0 as a fencing token.
type ownershipToken struct {
	Epoch *uint64 `json:"epoch,omitempty"`
	Claim *string `json:"claim,omitempty"`
}

func newOwnershipToken(m pb.Mode, epoch uint64, claim string) ownershipToken {
	if m == pb.Mode_TOLERANT {
		return ownershipToken{Claim: &claim}
	}
	return ownershipToken{Epoch: &epoch}
}

func formatTokenHeader(m pb.Mode) string {
	if m == pb.Mode_TOLERANT {
		return "CLAIM"
	}
	return "EPOCH"
}

// formatToken returns "" if the resource has no owner.
func (p ownershipToken) formatToken() string {
	if p.Claim != nil {
		return *p.Claim
	}
	return formatNonZero(*p.Epoch)
}

// describeToken returns the claim id, or "epoch N".
func (p ownershipToken) describeToken() string {
	if p.Claim != nil {
		return *p.Claim
	}
	return "epoch " + p.formatToken()
}

func formatUint[N uint32 | ~uint64](n N) string { return strconv.FormatUint(uint64(n), 10) }

func formatNonZero[N uint32 | ~uint64](n N) string {
	if n == 0 {
		return ""
	}
	return formatUint(n)
}

// formatPartitionLabel returns name, or index if the partition has no name.
func formatPartitionLabel(index uint32, name string) string { return cmp.Or(name, formatUint(index)) }

// formatLoad returns load with at least three significant digits, or "" for 0.
func formatLoad(load float64) string {
	switch {
	case load == 0:
		return ""
	case load >= 100 && load < 1e15:
		return strconv.FormatFloat(load, 'f', 0, 64)
	}
	return strconv.FormatFloat(load, 'g', 3, 64)
}

func formatYesNo(value bool) string {
	if value {
		return "yes"
	}
	return "no"
}

func formatCount(n uint32, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return formatUint(n) + " " + noun + "s"
}

// decodeTime returns the zero time if t is nil.
func decodeTime(t *timestamppb.Timestamp) time.Time {
	if t == nil {
		return time.Time{}
	}
	return t.AsTime()
}

// formatLocalTime formats t in the local time zone, without spaces. It returns "" for the zero time.
func formatLocalTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Local().Format("2006-01-02T15:04:05.000Z07:00")
}

// formatExamples formats lines for a command's Help method. A test parses each line.
func formatExamples(lines ...string) string {
	return "Examples:\n\n  " + strings.Join(lines, "\n  ")
}
