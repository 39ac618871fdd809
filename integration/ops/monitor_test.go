//go:build system

package ops

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestSystemAlertRulesPassPromtool(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(deployDir, "prometheus")
	runCommand(t, "promtool", "check", "config", dir+"/prometheus.yml")
	runCommand(t, "promtool", "check", "rules", dir+"/alerts.yml")
	runCommand(t, "promtool", "test", "rules", dir+"/alerts_test.yml")
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(readFile(t, dir, "alerts.yml"), -1) {
		if !strings.Contains(readFile(t, dir, "alerts_test.yml"), "- alertname: "+alert[1]+"\n") {
			t.Errorf("no test fires %s", alert[1])
		}
	}
}

func TestSystemServersExportExactlyDocumentedMetrics(t *testing.T) {
	d := startDeployment(t)
	activeLoad := d.startWorkload()
	d.runProcedure("Monitor")
	activeLoad.requireNoReassignment()

	var pages string
	for _, unit := range []string{coreUnit, edgeUnit} {
		for n := 1; n <= 3; n++ {
			pages += d.waitForPage(n, unit, "/metrics", http.StatusOK, "\ndoyen_certificate_expiry_timestamp_seconds ")
		}
	}
	// A name may be followed by one label, with or without its value.
	metricPattern := regexp.MustCompile(`\b(doyen_[a-z_]*[a-z])\b(?:\{(\w+(?:="\w+")?))?`)
	_, coreTable, _ := strings.Cut(readFile(t, "../../docs/core.md"), "\n## Metrics\n")
	_, coreTable, _ = strings.Cut(coreTable, "|---")
	coreTable = regexp.MustCompile(`(?m)^\| [^|]*`).ReplaceAllStringFunc(coreTable, func(names string) string {
		return strings.ReplaceAll(names, " `", " `doyen_core_")
	})
	documented := map[string]bool{}
	docs := coreTable + readFile(t, manualPath) + readFile(t, "../../docs/modes.md")
	for _, match := range metricPattern.FindAllStringSubmatch(docs, -1) {
		documented[match[1]] = true
	}
	for _, match := range metricPattern.FindAllStringSubmatch(docs+readFile(t, deployDir, "prometheus/alerts.yml"), -1) {
		seriesPattern := `(?m)^` + match[1] + `(_count)?[{ ].*` + match[2]
		isConditional := match[1] == "doyen_edge_cluster_conflict" // This metric is exported only during a conflict.
		if !isConditional && !regexp.MustCompile(seriesPattern).MatchString(pages) {
			t.Errorf("no server exports %s", match[0])
		}
	}
	for _, match := range regexp.MustCompile(`# TYPE (doyen_\w+)`).FindAllStringSubmatch(pages, -1) {
		if !documented[match[1]] {
			t.Errorf("the manual does not document %s", match[1])
			documented[match[1]] = true
		}
	}
}

func TestSystemUnitsPassSystemdAnalyze(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	for _, unit := range []string{coreUnit, edgeUnit} {
		// `systemd-analyze verify` requires the executable to exist, and reports most errors only
		// as warnings.
		requireNoError(t, os.WriteFile(filepath.Join(dir, unit), nil, 0o755))
		file := filepath.Join(dir, unit+".service")
		text := strings.ReplaceAll(readFile(t, deployDir, "systemd", unit+".service"), "/usr/local/bin", dir)
		requireNoError(t, os.WriteFile(file, []byte(text), 0o644))
		if warnings := runCommand(t, "systemd-analyze", "verify", file); strings.Contains(warnings, unit) {
			t.Error(warnings)
		}
		runCommand(t, "systemd-analyze", "security", "--offline=true", "--threshold=25", file) // maximum exposure level: 2.5 of 10
	}
}
