package procs

import "syscall"

// newProcessAttributes sets Pdeathsig, so the process is killed if the test binary times out.
func newProcessAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
