//go:build system

package fencing

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/doyen/doyen/gateway/fence"
)

func TestSQLiteStatementsRunInNode(t *testing.T) {
	const script = `
const [path, schema, statement] = process.argv.slice(1).map(argument => argument.slice(1));
const db = new (require('node:sqlite').DatabaseSync)(path);
db.exec(schema);
const epoch = 1798912345678901;
for (const token of [['g#0', epoch + 1, epoch], ['g#1', BigInt(epoch + 3), BigInt(epoch + 2)], ['g#0', epoch + 1, epoch],
  ['a', '10', '0'], ['a', '9', '0'], ['a', 'x', 0], ['a', 11, null], ['a', 11.5, 0], ['b#0', '10', '9'], ['b#1', '8', '7']]) {
  try {
    db.prepare(statement).run(...token);
    console.log('ok');
  } catch (error) {
    console.log(error.message.split(' ')[0]);
  }
}`
	path := filepath.Join(t.TempDir(), "test.db")
	// The '=' keeps node from reading an SQL comment as an option.
	node := exec.CommandContext(t.Context(), "node", "-e", script, "="+path, "="+fence.SQLiteSchema, "="+fence.SQLiteCheckToken)
	node.Stderr = t.Output()
	output, err := node.Output()
	requireNoError(t, err)
	const expected = "ok ok DOYEN_STALE ok DOYEN_STALE DOYEN_INVALID DOYEN_INVALID DOYEN_INVALID ok DOYEN_STALE"
	if actual := strings.Join(strings.Fields(string(output)), " "); actual != expected {
		t.Fatalf("got %q, expected %q", actual, expected)
	}
	expectStale(t, fence.SQLite(openDatabase(t, "sqlite", path)).Advance(t.Context(), newToken("g#1", baseEpoch+2)), baseEpoch+3)
}
