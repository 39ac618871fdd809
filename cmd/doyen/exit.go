package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"syscall"
	"unicode"
	"unicode/utf8"

	"github.com/alecthomas/kong"

	"github.com/doyen/doyen/cmd/doyen/internal/supervise"
	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// The exit codes that scripts rely on.
const (
	exitFailed      = 1
	exitUsage       = 2
	exitUnavailable = 69
	exitHeld        = 75
	exitLost        = 76
	exitKilled      = 128 + int(syscall.SIGKILL)
)

// exitCode is an error that sets the exit code and prints nothing: a child's code, or a result that
// was already printed.
type exitCode int

func (c exitCode) Error() string { return "exit code " + strconv.Itoa(int(c)) }

// exitError is an error with a message and an explicit exit code.
type exitError struct {
	code    int
	message string
}

func (e exitError) Error() string { return e.message }

// signalError is the cancellation cause of a command's context after a signal.
type signalError syscall.Signal

func (i signalError) Error() string { return "stopped by a signal: " + syscall.Signal(i).String() }

// usageErrorf returns an INVALID error, which exits with exitUsage.
func usageErrorf(format string, args ...any) error {
	return errs.New(pb.Code_INVALID, format, args...)
}

// wrapParseError appends the selected command's --help invocation to err.
func wrapParseError(err error) error {
	command := "doyen"
	if parseErr, ok := errors.AsType[*kong.ParseError](err); ok && parseErr.Context != nil && parseErr.Context.Selected() != nil {
		command = parseErr.Context.Selected().FullPath()
		if numberErr := validateNegativeNumbers(parseErr.Context); numberErr != nil {
			return numberErr
		}
	}
	if strings.HasSuffix(err.Error(), "?") {
		return usageErrorf("%v See `%s --help`", err, command)
	}
	return usageErrorf("%v; see `%s --help`", err, command)
}

// numberValidator is a command with a numeric positional argument.
type numberValidator interface{ validateNumber(float64) error }

// validateNegativeNumbers returns the selected command's error for a negative argument, which the parser
// reports as an unknown flag.
func validateNegativeNumbers(parsed *kong.Context) error {
	validator, ok := parsed.Selected().Target.Addr().Interface().(numberValidator)
	if !ok {
		return nil
	}
	for _, arg := range parsed.Args {
		if number, err := strconv.ParseFloat(arg, 64); err == nil && number < 0 {
			return validator.validateNumber(number)
		}
	}
	return nil
}

// reportError prints err as one line, and returns the code to exit with.
func reportError(ctx context.Context, stderr io.Writer, err error) int {
	if err == nil {
		return 0
	}
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	}
	if signal, ok := errors.AsType[signalError](err); ok {
		return 128 + int(signal)
	}
	// After a signal, a cancellation or a transient error is not reported as a cluster failure.
	if signal, ok := errors.AsType[signalError](context.Cause(ctx)); ok &&
		(errors.Is(err, context.Canceled) || errs.IsTransient(err)) {
		return 128 + int(signal)
	}
	_, _ = fmt.Fprintln(stderr, "doyen:", escapeControls(formatErrorWithAdvice(err))) // A failure to write to stderr cannot be reported.
	return selectExitCode(err)
}

func selectExitCode(err error) int {
	if exit, ok := errors.AsType[exitError](err); ok {
		return exit.code
	}
	if start, ok := errors.AsType[*supervise.StartError](err); ok {
		return start.ExitCode()
	}
	switch {
	case errors.Is(err, client.ErrLost):
		return exitLost
	case errors.Is(err, client.ErrHeld):
		return exitHeld
	case errors.Is(err, client.ErrInvalid), errors.Is(err, client.ErrLimit):
		return exitUsage
	case errs.IsTransient(err):
		return exitUnavailable
	}
	return exitFailed
}

// escapeControls escapes control, line-separator and bidirectional characters, so that user-supplied
// text cannot inject terminal sequences or extra lines.
func escapeControls(text string) string {
	var b strings.Builder
	for _, r := range strings.ToValidUTF8(text, string(utf8.RuneError)) {
		if unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control) {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}
