package fence

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestManualMatchesSQLAndLuaConstants(t *testing.T) {
	manual, err := os.ReadFile("../../docs/fencing.md")
	requireNoError(t, err)
	var documented []string
	for _, block := range regexp.MustCompile("(?s)```(?:sql|lua)\n(.*?)\n```").FindAllSubmatch(manual, -1) {
		documented = append(documented, string(block[1]))
	}
	if expected := []string{PostgresCheckToken, SQLiteCheckToken, strings.TrimSpace(RedisCheckToken)}; !slices.Equal(documented, expected) {
		t.Errorf("the manual shows\n%s\n\nbut the guards run\n%s", strings.Join(documented, "\n"), strings.Join(expected, "\n"))
	}
	for _, name := range []string{RedisKey("RESOURCE"), ResourceHeader, EpochHeader, GroupEpochHeader, NamedHeader, HighestHeader, staleReason} {
		if !strings.Contains(string(manual), "`"+name+"`") {
			t.Errorf("the manual does not name %s", name)
		}
	}
}
