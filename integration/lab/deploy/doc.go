// Package deploy contains the system tests of the Compose file and the Kubernetes manifests. They
// run each container's command on a separate loopback address.
package deploy
