// Package integration holds whole-cluster tests: in virtual time with package sim, and on real
// processes with package procs. It exports nothing.
package integration
