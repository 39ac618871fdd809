//go:build linux

package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// renderChart returns an SVG bar chart of Doyen's speedup over the peer in each row, on a
// logarithmic axis, with a mark at the target.
func renderChart(lines []reportLine) string {
	const left, right, top, rowHeight = 390.0, 790.0, 64, 28
	lines = slices.DeleteFunc(slices.Clone(lines), func(l reportLine) bool {
		_, ok := l.computeRatio()
		return !ok || l.doyen.lowest == 0 || l.baselineValue.lowest == 0 || !slices.Contains(l.baseline.systems, etcdName)
	})
	// toSpeedup inverts a cost ratio, so that a higher value is always better.
	toSpeedup := func(l reportLine, ratio float64) float64 {
		if l.unit == unitPerSecond {
			return ratio
		}
		return 1 / ratio
	}
	minExponent, maxExponent := -1.0, 1.0 // base-2 exponents of the axis limits
	for _, l := range lines {
		lowest, highest := l.computeRatioRange()
		for _, speedup := range []float64{toSpeedup(l, lowest), toSpeedup(l, highest), toSpeedup(l, l.targetRatio)} {
			minExponent, maxExponent = min(minExponent, math.Floor(math.Log2(speedup))), max(maxExponent, math.Ceil(math.Log2(speedup)))
		}
	}
	scaleX := func(speedup float64) float64 {
		return left + (right-left)*(math.Log2(speedup)-minExponent)/(maxExponent-minExponent)
	}

	var svg strings.Builder
	writeLine := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	bottom := top + rowHeight*len(lines)
	writeLine(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1020 %d" font-family="sans-serif" font-size="13" fill="#222" role="img">`, bottom+34)
	writeLine(`<title>Doyen beside etcd and ZooKeeper</title><rect width="100%%" height="100%%" fill="#fff"/>`)
	writeLine(`<text x="16" y="26" font-size="16" font-weight="bold">How many times better Doyen is than its peer</text>`)
	writeLine(`<text x="16" y="46" fill="#555">The peer is etcd or, where starred, the better of etcd and ZooKeeper. A black mark is the target, and a thin line the range of the rounds.</text>`)
	for exponent := minExponent; exponent <= maxExponent; exponent++ {
		speedup := math.Exp2(exponent)
		writeLine(`<path d="M%.1f %dV%d" stroke="#ddd"/><text x="%.1[1]f" y="%[4]d" text-anchor="middle" fill="#555">%.3[5]g×</text>`, scaleX(speedup), top, bottom, bottom+18, speedup)
	}
	for i, l := range lines {
		ratio, _ := l.computeRatio()
		y, speedup, title, color, labelSuffix := top+rowHeight*i, toSpeedup(l, ratio), l.title, "#2b6cb0", ""
		if l.formatVerdict() != verdictMet {
			color, labelSuffix = "#dd6b20", ", missed"
		}
		lowest, highest := l.computeRatioRange()
		worst, best := min(toSpeedup(l, lowest), toSpeedup(l, highest)), max(toSpeedup(l, lowest), toSpeedup(l, highest))
		if worst != best {
			labelSuffix = fmt.Sprintf(" (%.2f to %.2f)%s", worst, best, labelSuffix)
		}
		if len(l.baseline.systems) > 1 {
			title += " *"
		}
		writeLine(`<text x="%.0f" y="%d" text-anchor="end">%s</text>`, left-12, y+18, html.EscapeString(title))
		writeLine(`<rect x="%.1f" y="%d" width="%.1f" height="16" fill="%s"/>`, min(scaleX(1), scaleX(speedup)), y+6, math.Abs(scaleX(speedup)-scaleX(1)), color)
		writeLine(`<path d="M%.1f %dv8m0 -4H%.1fm0 -4v8" stroke="#222" fill="none"/>`, scaleX(worst), y+10, scaleX(best))
		writeLine(`<path d="M%.1f %dv22" stroke="#000" stroke-width="2"/>`, scaleX(toSpeedup(l, l.targetRatio)), y+3)
		writeLine(`<text x="%.0f" y="%d">%.2f×%s</text>`, right+14, y+18, speedup, labelSuffix)
	}
	writeLine(`</svg>`)
	return svg.String()
}
