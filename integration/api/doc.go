// Package api tests the gateway without the SDK: over HTTP and plain gRPC, on loopback
// sockets, with real edges and a real core. It holds only tests, and is not stable API.
package api
