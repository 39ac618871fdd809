// Package ops contains the system tests for installing and operating Doyen: the procedures in
// docs/operations.md, the units and alert rules in docs/deploy, and the release archive. They use
// only temporary directories and loopback.
package ops
