package supervise

import (
	"encoding/gob"
	"io"
	"syscall"
	"time"
)

// request is a message from the wrapper to the guardian. The first has only Setup. Every later one is
// also a heartbeat that carries the current deadlines.
type request struct {
	SentAt    time.Duration
	Deadlines deadlines
	Grace     time.Duration
	Setup     *setupSpec
	Launch    *launchSpec    // in the second request only
	Signal    syscall.Signal // the signal to forward to the child, or 0
	Stop      bool
}

type setupSpec struct {
	WrapperPID  int
	Appointment *Appointment // nil unless the receiver is the witness
	TreeID      int64        // 0 unless the command has a Witness
}

type launchSpec struct {
	Path           string
	Args, Env      []string
	ExtraFileCount int
	WrapperGroup   int
	AllowTerminal  bool
	TempDirectory  string
	ObserveSignals bool
}

// report is a message from the guardian to the wrapper. The first report has ChildPID, and is sent
// when the child starts. The last has Done, and is sent when the whole tree has exited.
type report struct {
	ChildPID   int
	Done       bool
	Result     Result
	StartErrno syscall.Errno
}

// receiveMessages decodes messages from pipe until EOF, then closes the channel. Gob, unlike JSON,
// preserves arguments that are not UTF-8.
func receiveMessages[M request | report](pipe io.Reader) <-chan M {
	messages := make(chan M, 2) // buffers both reports, so the wrapper need not drain the channel
	go func() {
		defer close(messages)
		for decoder := gob.NewDecoder(pipe); ; {
			var m M
			if decoder.Decode(&m) != nil {
				return
			}
			messages <- m
		}
	}()
	return messages
}
