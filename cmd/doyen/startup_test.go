package main

import "testing"

// BenchmarkParseLock measures the argument parsing overhead of `doyen lock`.
func BenchmarkParseLock(b *testing.B) {
	for b.Loop() {
		if _, _, err := parseArgs([]string{"lock", "x", "--", "true"}, streams{}); err != nil {
			b.Fatal(err)
		}
	}
}
