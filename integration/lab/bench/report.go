//go:build linux

package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

// unit selects the format of a value. Higher is better only for unitPerSecond.
type unit int

const (
	unitCount unit = iota
	unitPerSecond
	unitSeconds
	unitCPUs
	unitBytes
	unitBytesPerSecond
)

const cpuSuffix = " of a CPU"

func (u unit) format(v float64) string {
	switch u {
	case unitPerSecond:
		return humanize.Comma(int64(v+0.5)) + "/s"
	case unitSeconds:
		v, prefix := humanize.ComputeSI(v)
		return fmt.Sprintf("%.3g %ss", v, prefix)
	case unitCPUs:
		return fmt.Sprintf("%.2f%%", 100*v) + cpuSuffix
	case unitBytes:
		return humanize.IBytes(uint64(v))
	case unitBytesPerSecond:
		return unitBytes.format(v) + "/s"
	}
	return humanize.Commaf(math.Round(100*v) / 100)
}

// cellValue is a table cell: a measured value, a failure, or empty.
type cellValue struct {
	value           float64 // the median
	lowest, highest float64
	known, failed   bool
}

func summarizeResult(r result) cellValue {
	if r.err != nil {
		return cellValue{failed: true}
	}
	return cellValue{value: computeMedian(r.samples), lowest: slices.Min(r.samples), highest: slices.Max(r.samples), known: true}
}

// formatWithRange appends the range of the rounds, if they differ.
func (f cellValue) formatWithRange(u unit) string {
	if f.failed || f.lowest == f.highest {
		return f.format(u)
	}
	return fmt.Sprintf("%s (%s to %s)", f.format(u), strings.TrimSuffix(u.format(f.lowest), cpuSuffix), strings.TrimSuffix(u.format(f.highest), cpuSuffix))
}

func (f cellValue) format(u unit) string {
	switch {
	case f.failed:
		return "failed"
	case f.known:
		return u.format(f.value)
	}
	return ""
}

// report formats results as Markdown tables.
type report struct {
	rows         []row
	results      []result
	peerVersions []string
}

// findBestMedian returns the best median among the variants of systems. It reports failure if any
// variant failed, because that variant might have been the fastest.
func (r report) findBestMedian(workloadName string, systems ...string) (best cellValue) {
	for _, result := range r.results {
		if result.workload != workloadName || !slices.Contains(systems, result.system) {
			continue
		}
		if result.err != nil {
			return cellValue{failed: true}
		}
		if v := summarizeResult(result); !best.known || (v.value > best.value) == (findWorkload(workloadName).unit == unitPerSecond) {
			best = v
		}
	}
	return best
}

// reportLine is a row with its measured values.
type reportLine struct {
	row
	unit                                  unit
	doyen, etcd, zooKeeper, baselineValue cellValue
}

func (r report) buildLines() (lines []reportLine) {
	for _, row := range r.rows {
		l := reportLine{
			row: row, unit: findWorkload(row.name).unit, doyen: r.findBestMedian(row.name, doyenName),
			etcd: r.findBestMedian(row.getPeerWorkload(), etcdName), zooKeeper: r.findBestMedian(row.getPeerWorkload(), zooKeeperName),
			baselineValue: cellValue{value: row.baseline.constant, lowest: row.baseline.constant, highest: row.baseline.constant, known: row.targetRatio != 0},
		}
		if row.baseline.systems != nil {
			l.baselineValue = r.findBestMedian(cmp.Or(row.baseline.workload, row.name), row.baseline.systems...)
		}
		for _, w := range row.prerequisites {
			l.doyen.failed = l.doyen.failed || r.findBestMedian(w, doyenName).failed
		}
		lines = append(lines, l)
	}
	return lines
}

func (l reportLine) computeRatio() (float64, bool) {
	return l.doyen.value / l.baselineValue.value, l.doyen.known && l.baselineValue.known && l.baselineValue.value != 0
}

// computeRatioRange returns the extremes of the ratio over all pairs of rounds.
func (l reportLine) computeRatioRange() (lowest, highest float64) {
	return l.doyen.lowest / l.baselineValue.highest, l.doyen.highest / l.baselineValue.lowest
}

func (l reportLine) formatRatio() string {
	ratio, ok := l.computeRatio()
	if !ok {
		return ""
	}
	if lowest, highest := l.computeRatioRange(); lowest != highest {
		return fmt.Sprintf("%.2f (%.2f to %.2f)", ratio, lowest, highest)
	}
	return fmt.Sprintf("%.2f", ratio)
}

func (l reportLine) formatTarget() string {
	switch {
	case l.targetRatio == 0:
		return ""
	case l.baseline.label == zeroBaseline.label:
		return zeroBaseline.label
	case l.baseline.constant != 0:
		return "≤ " + l.baseline.label
	}
	operator, label := "≤", l.baseline.label
	if l.unit == unitPerSecond {
		operator = "≥"
	}
	if slices.Contains(l.baseline.systems, doyenName) && l.baselineValue.known {
		label += " (" + l.baselineValue.format(l.unit) + ")"
	}
	return fmt.Sprintf("%s %.2g × %s", operator, l.targetRatio, label)
}

const verdictMet, verdictMissed = "met", "**missed**"

func (l reportLine) formatVerdict() string {
	switch threshold := l.targetRatio * l.baselineValue.value; {
	case l.doyen.failed || l.baselineValue.failed:
		return "**failed**"
	case !l.doyen.known || !l.baselineValue.known:
		return ""
	case l.doyen.value == threshold || (l.doyen.value > threshold) == (l.unit == unitPerSecond):
		return verdictMet
	}
	return verdictMissed
}

func (r report) writeMarkdown(w io.Writer) {
	if len(r.peerVersions) > 0 {
		fmt.Fprintf(w, "Peers: %s.\n\n", strings.Join(r.peerVersions, "; "))
	}
	writeTableHeader(w, "Row", "Work", "Doyen", "etcd", "ZooKeeper", "Ratio", "Target", "Result")
	for _, l := range r.buildLines() {
		writeTableRow(w, l.name, l.title, l.doyen.formatWithRange(l.unit), l.etcd.formatWithRange(l.unit), l.zooKeeper.formatWithRange(l.unit),
			l.formatRatio(), l.formatTarget(), l.formatVerdict())
		for _, result := range r.results {
			if result.system == floorName && result.workload == l.name {
				l.doyen = summarizeResult(result)
				writeTableRow(w, "", "Floor: "+result.variant, l.doyen.formatWithRange(l.unit), "", "", l.formatRatio(), "", "")
			}
		}
	}
	fmt.Fprint(w, "\nEvery recipe tried; a system's best stands above.\n\n")
	writeTableHeader(w, "Work", "System", "Recipe", "Median", "Range", "Remark")
	for _, workload := range workloads {
		for _, result := range r.results {
			switch u := workload.unit; {
			case result.workload != workload.name:
			case result.err != nil:
				writeTableRow(w, workload.name, result.system, result.variant, "failed", "", result.err.Error())
			default:
				rangeText := u.format(slices.Min(result.samples)) + " to " + u.format(slices.Max(result.samples))
				if len(result.samples) == 1 {
					rangeText = ""
				}
				writeTableRow(w, workload.name, result.system, result.variant, u.format(computeMedian(result.samples)), rangeText, result.remark)
			}
		}
	}
}

func writeTableHeader(w io.Writer, titles ...string) {
	writeTableRow(w, titles...)
	fmt.Fprintln(w, strings.Repeat("|---", len(titles))+"|")
}

var cellEscaper = strings.NewReplacer("|", `\|`, "\n", " ")

func writeTableRow(w io.Writer, cells ...string) {
	for _, cell := range cells {
		fmt.Fprintf(w, "| %s ", cellEscaper.Replace(cell))
	}
	fmt.Fprintln(w, "|")
}
