package supervise

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// witnessName is the argv[0] of a Witness's process.
const witnessName = "lease-witness"

// wrapperExitTimeout bounds the wait between the end of the request pipe and the wrapper's exit.
const wrapperExitTimeout = 5 * time.Second

// Appointment is what a witness needs to report the wrapper's exit. It travels only on the request
// pipe, which no child inherits.
type Appointment struct {
	Gateways []string
	Certs    string
	TTL      time.Duration
	Token    [32]byte
}

// Witness is a process that reports once the wrapper has exited and so has every tree that was run with
// it as Command.Witness. It is for a wrapper that runs any number of commands on one session.
//
// It reads a pipe of tree events. The wrapper writes a tree's id before it lets the guardian start the
// tree, and whichever process proves the tree's exit writes the negated id. So the tree of a guardian
// that is killed together with the wrapper never ends, and prevents the report.
type Witness struct {
	process    *Process
	events     *os.File
	lastTreeID atomic.Int64
}

// StartWitness starts a witness, which must be closed.
func StartWitness(appointment *Appointment) (*Witness, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	p := &Process{command: Command{Stdin: reader, Appointment: appointment}}
	if err := p.start(witnessName); err != nil {
		writer.Close()
		return nil, fmt.Errorf("cannot start the witness process: %w", err)
	}
	return &Witness{process: p, events: writer}, nil
}

// Close kills the witness, which then reports nothing.
func (w *Witness) Close() {
	w.process.Close()
	w.events.Close()
}

// recordTreeEvent is a no-op on a nil receiver.
func (w *Witness) recordTreeEvent(event int64) {
	if w == nil {
		return
	}
	_ = w.process.guardian.Process.Signal(syscall.SIGCONT) // A stopped witness would let the pipe fill.
	if writeTreeEvent(w.events, event) != nil {
		w.process.Close() // A witness that has missed a tree must not report.
	}
}

// writeTreeEvent makes one write of less than PIPE_BUF bytes, which is atomic.
func writeTreeEvent(pipe io.Writer, event int64) error {
	return binary.Write(pipe, binary.NativeEndian, event)
}

// waitForTrees reads tree events until every writer has closed the pipe. It reports whether each tree
// that started has exited.
func waitForTrees(pipe io.Reader) bool {
	running := map[int64]bool{}
	for {
		var event int64
		if err := binary.Read(pipe, binary.NativeEndian, &event); err != nil {
			return errors.Is(err, io.EOF) && len(running) == 0
		}
		if event > 0 {
			running[event] = true
		} else {
			delete(running, -event)
		}
	}
}

// waitForWrapperExit reports whether this process has been reparented, which happens only when the last
// thread of its parent exits. A closed pipe would not prove that. The new parent is an ancestor of the
// wrapper, so it cannot have reused wrapperPID.
func waitForWrapperExit(wrapperPID int) bool {
	deadline := time.Now().Add(wrapperExitTimeout)
	for backoff := 100 * time.Microsecond; os.Getppid() == wrapperPID; backoff = min(2*backoff, maxHeartbeatInterval) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(backoff)
	}
	return true
}

// closeStandardStreams lets a reader of the command's output see EOF while the report is retried.
func closeStandardStreams() {
	for _, stream := range []*os.File{os.Stdin, os.Stdout, os.Stderr} {
		stream.Close()
	}
}
