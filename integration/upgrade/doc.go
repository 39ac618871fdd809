// Package upgrade tests this source tree against real binaries of the previous
// release, which it builds from git history into bin/test. It holds only tests.
package upgrade
