// Package tolerant tests tolerant groups through splits and successions, on simulated clusters with no core.
package tolerant
