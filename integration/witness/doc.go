// Package witness tests an edge as the witness of SDK programs, on real processes. Its tests need
// Linux 6.5, and root for PID namespaces.
package witness
