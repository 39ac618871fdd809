package httpapi

import (
	"context"
	"net/http"

	"google.golang.org/protobuf/proto"
)

// encodeResponse returns the value that the generated routes write for response.
func encodeResponse(ctx context.Context, response proto.Message) (any, error) {
	if line := getUsage(ctx).sharedLine; line != nil {
		return line, nil
	}
	return encodePage(response)
}

// abortingWriter ends the handler when a write fails. The generated routes would instead print a line
// to standard error for each client that disconnects or times out.
type abortingWriter struct{ http.ResponseWriter }

// Unwrap is for http.ResponseController.
func (w abortingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w abortingWriter) Write(data []byte) (int, error) {
	n, err := w.ResponseWriter.Write(data)
	abortOnError(err)
	return n, nil
}

// Flush implements http.Flusher.
func (w abortingWriter) Flush() { abortOnError(http.NewResponseController(w.ResponseWriter).Flush()) }

// abortOnError makes the server close the connection, without logging, unless err is nil.
func abortOnError(err error) {
	if err != nil {
		panic(http.ErrAbortHandler)
	}
}
