// Package doyenv1 holds the messages and services of every connection, and of the core's log and
// snapshots. `make generate` generates it from the .proto files in this directory. It is not stable
// API.
package doyenv1
