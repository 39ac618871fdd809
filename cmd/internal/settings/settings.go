// Package settings normalizes this process's DOYEN_ environment variables before flag parsing.
package settings

import (
	"os"
	"strings"
)

// TrimCarriageReturns removes the trailing carriage return that a CRLF environment file leaves on each
// value.
func TrimCarriageReturns() {
	for _, variable := range os.Environ() {
		if name, value, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "DOYEN_") && strings.HasSuffix(value, "\r") {
			_ = os.Setenv(name, strings.TrimSuffix(value, "\r")) // name comes from os.Environ, so it is valid.
		}
	}
}
