//go:build planted

package chaos

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
)

// The mutations are compiled in through an overlay, so the source is never changed, and enabled one
// at a time. The seed that detects a mutation must pass with the mutation disabled.
func TestCheckerDetectsEveryMutation(t *testing.T) {
	const maxAttempts = 60
	sources := buildMutatedSources(t)
	binary, tolerantBinary := compileWithOverlay(t, ".", sources), compileWithOverlay(t, "../tolerant", sources)
	for _, p := range mutations {
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			run := func(seed int, edits []edit) ([]byte, error) {
				selection := mutationVariable + "="
				for _, e := range edits {
					selection += e.getID()
				}
				command := exec.Command(binary, "-test.run=^TestGuaranteesHoldUnderSeededFaults$", "-test.timeout=5m",
					"-seeds=1", fmt.Sprint("-seed=", seed), "-faults="+p.faults)
				if p.faults == tolerantFaults {
					command = exec.Command(tolerantBinary, "-test.run=UnderSeededFaults$", "-test.timeout=5m", "-seeds=1", fmt.Sprint("-seed=", seed))
				}
				command.Env = append(os.Environ(), selection)
				return command.CombinedOutput()
			}
			violation := regexp.MustCompile(fmt.Sprintf("violation of %q.*", p.rule))
			for seed := 1; seed <= maxAttempts; seed++ {
				if output, err := run(seed, p.edits); err != nil && violation.Match(output) {
					t.Logf("detected by seed %d: %s", seed, violation.Find(output))
					if output, err := run(seed, nil); err != nil {
						t.Fatalf("the run fails with no mutation: %v\n%s", err, output)
					}
					return
				}
			}
			t.Errorf("none of %d runs violated the rule %q", maxAttempts, p.rule)
		})
	}
}

// compileWithOverlay builds the test binary of packagePath with sources replacing the files at
// their paths.
func compileWithOverlay(t *testing.T, packagePath string, sources map[string]string) (binary string) {
	write := func(name string, text []byte) string {
		path := filepath.Join(t.TempDir(), name)
		requireNoError(t, os.WriteFile(path, text, 0o600))
		return path
	}
	replace := map[string]string{}
	for original, text := range sources {
		replace[original] = write(filepath.Base(original), []byte(text))
	}
	text, err := json.Marshal(struct{ Replace map[string]string }{replace})
	requireNoError(t, err)
	binary = filepath.Join(t.TempDir(), "chaos.test")
	build := exec.Command("go", "test", "-c", "-tags=planted", "-vet=off", "-overlay", write("overlay.json", text), "-o", binary, packagePath)
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("the overlay does not compile: %v\n%s", err, output)
	}
	return binary
}
