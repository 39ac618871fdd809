package transport

import (
	"errors"
	"io"
)

// CopyStream passes each message from receive to send. It returns nil when receive
// returns io.EOF, and otherwise the first error from either function.
func CopyStream[T any](receive func() (T, error), send func(T) error) error {
	for {
		message, err := receive()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = send(message)
		}
		if err != nil {
			return err
		}
	}
}
