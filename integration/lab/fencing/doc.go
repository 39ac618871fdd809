// Package fencing tests and benchmarks the guards of gateway/fence against real stores. It contains
// only tests, which use temporary directories and loopback.
package fencing
