// Package build reports a binary's version, from linker flags or embedded build information.
package build

import "runtime/debug"

// Version is set by the Makefile's linker flags. It defaults to the module version that `go install`
// and `go build` record.
var Version string

func init() {
	if Version != "" {
		return
	}
	Version = "dev"
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		Version = info.Main.Version
	}
}
