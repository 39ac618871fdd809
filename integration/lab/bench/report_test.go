//go:build linux

package main

import (
	"context"
	"encoding/xml"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func selectRow(name string) []row {
	return slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return r.name != name })
}

func newResult(system, workloadName string, samples ...float64) result {
	return result{system: system, workload: workloadName, samples: samples}
}

func TestVerdictWithSeveralPeerVariantsUsesBestMedian(t *testing.T) {
	failedResult := result{system: etcdName, workload: "lock-256", err: errors.New("refused")}
	for _, c := range []struct {
		name, row, expected string
		results             []result
	}{
		{"seven times the better peer", "lock-256", verdictMet, []result{newResult(doyenName, "lock-256", 1, 70, 80), newResult(etcdName, "lock-256", 8), newResult(zooKeeperName, "lock-256", 10)}},
		{"higher-throughput variant", "lock-256", verdictMissed, []result{newResult(doyenName, "lock-256", 70), newResult(etcdName, "lock-256", 11), newResult(etcdName, "lock-256", 2)}},
		{"failed variant", "lock-256", "**failed**", []result{newResult(doyenName, "lock-256", 50), newResult(etcdName, "lock-256", 1), failedResult}},
		{"no peer", "lock-256", "", []result{newResult(doyenName, "lock-256", 50)}},
		{"lower-latency variant", "lock-1", verdictMissed, []result{newResult(doyenName, "lock-1", 2), newResult(etcdName, "lock-1", 4), newResult(etcdName, "lock-1", 2)}},
		{"ZooKeeper is the better peer", "lock-1", verdictMissed, []result{newResult(doyenName, "lock-1", 2), newResult(etcdName, "lock-1", 4), newResult(zooKeeperName, "lock-1", 3)}},
		{"the floor is not a peer", "lock-1", verdictMet, []result{newResult(doyenName, "lock-1", 2), newResult(etcdName, "lock-1", 4), newResult(floorName, "lock-1", 1)}},
		{"no election", "elections", verdictMet, []result{newResult(doyenName, "elections", 0)}},
		{"an election", "elections", verdictMissed, []result{newResult(doyenName, "elections", 1)}},
	} {
		if actual := (report{rows: selectRow(c.row), results: c.results}).buildLines()[0].formatVerdict(); actual != c.expected {
			t.Errorf("%s: got %q, expected %q", c.name, actual, c.expected)
		}
	}
}

func TestListWorkloadsForRowIncludesBaseline(t *testing.T) {
	for _, c := range []struct {
		row      string
		env      environment
		expected []string
	}{
		{"unary", envDoyen, []string{"unary"}},
		{"unary", envEtcd, []string{"lock-256"}},
		{"tls", envDoyen, []string{"lock-256"}},
		{"tls", envDoyenTLS, []string{"tls"}},
		{"tls", envEtcd, nil},
		{"check-1-slow", envDoyen, []string{"check-1"}},
		{"check-1-slow", envEtcdSlowDisk, []string{"check-1-slow"}},
		{"check-1-slow", envFloor, nil},
		{"lock-1", envFloor, []string{"lock-1"}},
		{"locate", envMachine, []string{"hash"}},
		{"elections", envDoyen, []string{"lock-1024", "elections"}},
	} {
		if actual := listWorkloads(selectRow(c.row), c.env); !slices.Equal(actual, c.expected) {
			t.Errorf("row %s in environment %d runs %v, expected %v", c.row, c.env, actual, c.expected)
		}
	}
}

func TestChartWithMissedTargetShowsMissedLabel(t *testing.T) {
	svg := renderChart(report{rows: rows, results: []result{newResult(doyenName, "lock-1", 2, 4, 5), newResult(etcdName, "lock-1", 1, 2, 3)}}.buildLines())
	var parsed struct {
		Text []string `xml:"text"`
	}
	if err := xml.Unmarshal([]byte(svg), &parsed); err != nil || !slices.Contains(parsed.Text, "0.50× (0.20 to 1.50), missed") || strings.Contains(svg, "%!") {
		t.Fatalf("expected valid SVG with a missed label; parse error %v in:\n%s", err, svg)
	}
}

func TestMarkdownShowsRangesAndFloor(t *testing.T) {
	floorResult := newResult(floorName, "lock-1", 1)
	floorResult.variant = "TCP"
	var text strings.Builder
	report{rows: selectRow("lock-1"), results: []result{newResult(doyenName, "lock-1", 2, 4, 5), newResult(etcdName, "lock-1", 2), floorResult}}.writeMarkdown(&text)
	for _, expected := range []string{"| 4 s (2 s to 5 s) | 2 s |  | 2.00 (1.00 to 2.50) |", "| Floor: TCP | 1 s |  |  | 0.50 |"} {
		if !strings.Contains(text.String(), expected) {
			t.Errorf("expected %q in:\n%s", expected, &text)
		}
	}
}

func TestRateIsSteadyOnlyAfterItStopsRising(t *testing.T) {
	for _, c := range []struct {
		rates    []float64
		expected bool
	}{
		{[]float64{50, 50, 50, 50, 50}, false},
		{[]float64{20, 40, 60, 60, 60, 65}, false},
		{[]float64{20, 40, 60, 61, 55, 60}, true},
	} {
		if actual := isRateSteady(c.rates); actual != c.expected {
			t.Errorf("isRateSteady(%v) = %t, expected %t", c.rates, actual, c.expected)
		}
	}
}

func TestContentionWithoutMutualExclusionFails(t *testing.T) {
	noopStrategy := lockStrategy{openLocker: func(*trial, sessionOptions) locker {
		return func(context.Context, string) (lease, error) {
			return releaseFunc(func(context.Context) error { return nil }), nil
		}
	}}
	synctest.Test(t, func(t *testing.T) {
		err := runTrial(t.Context(), &settings{Duration: time.Second}, time.Minute, func(t *trial) {
			measureContention(&measurement{trial: t, command: &compareCommand{Rounds: 1}}, noopStrategy)
		})
		if err == nil || !strings.Contains(err.Error(), "at once") {
			t.Fatalf("got %v, expected a mutual exclusion error", err)
		}
	})
}
