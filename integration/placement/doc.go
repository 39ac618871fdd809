// Package placement tests named partitions, load, warm hand-off and stuck workers through the Go SDK,
// on whole clusters in virtual time.
package placement
