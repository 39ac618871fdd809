package leasetime

import "golang.org/x/sys/unix"

// suspendAwareClock includes suspended time, as CLOCK_MONOTONIC_RAW does on macOS.
const suspendAwareClock = unix.CLOCK_MONOTONIC_RAW
